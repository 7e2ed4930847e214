"""The docs' examples. A block after `<!-- tested -->` is run, and every command is parsed."""

import re
import shlex
import shutil
import subprocess
from dataclasses import fields
from pathlib import Path

import click
import pytest

from quant_pipeline.cli.main import main
from quant_pipeline.cli.run import command as run
from quant_pipeline.schema.request import Options, parse_formats, parse_options
from quant_pipeline.schema.result import Result
from tests.assets.helpers import invoke

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
TESTED_PAGES = [page for page in PAGES if "<!-- tested -->\n" in page.read_text()]
BLOCK = re.compile(r"(<!-- tested -->\n)?```(\w*)\n(.*?)```", re.DOTALL)
COMMAND = re.compile(r"^(?:\$ )?(?:\w+=\S+ )*(?:\.venv/bin/)?((?:quant-pipeline|make) .*)", re.M)


def commands(page):
    for _, _, code in BLOCK.findall(page.read_text()):
        for line in COMMAND.findall(code.replace("\\\n", " ")):
            yield shlex.split(re.split(r" [|>]| &&", line)[0], comments=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_shown_exists_with_those_options(page):
    for program, name, *words in commands(page):
        if program == "make":
            done = subprocess.run(["make", "--dry-run", name], cwd=ROOT, capture_output=True)
            assert done.returncode == 0, done.stderr
            continue
        typed = main.get_command(click.Context(main), name).make_context(name, words).params
        if name in ("run", "plan"):
            parse_formats(typed["format"] or ["all"])
            parse_options({key: typed[key] for key in Options.model_fields if typed[key]})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file(page):
    links = re.findall(r"\]\((?!\w+:|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", page.read_text()))
    titles = (re.sub(r"\]\(.*?\)", "", heading).lower() for heading in headings)
    return {re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_anchor_leads_to_a_heading(page):
    links = re.findall(r"\]\((?!\w+:)([^)#]*)#([^)]+)\)", page.read_text())
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links
        if anchor not in anchors(page.parent / (file or page.name))
    ]
    assert broken == []


def test_the_reference_names_every_option_and_key():
    reference = (ROOT / "docs/command-line.md").read_text()
    options = [each.opts[0] for each in run.params if isinstance(each, click.Option)]
    names = options + [field.name for field in fields(Result)]
    assert [name for name in names if not re.search(f"`{name}[ `]", reference)] == []


@pytest.mark.slow
@pytest.mark.parametrize("page", TESTED_PAGES, ids=lambda page: page.name)
def test_the_quick_examples_run(page, model, text, tmp_path, monkeypatch):
    """They run in this process. test_install.py runs the installed command."""
    (tmp_path / "my-model").symlink_to(model)
    shutil.copy(text, tmp_path / "text.jsonl")
    monkeypatch.chdir(tmp_path)
    for tested, language, code in BLOCK.findall(page.read_text()):
        if tested and language == "python":
            exec(code, {})
        elif tested:
            for program, *words in map(shlex.split, code.splitlines()):
                done = invoke(*words)
                assert (program, done.exit_code) == ("quant-pipeline", 0), done.output
