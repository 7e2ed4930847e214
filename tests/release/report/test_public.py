"""A word that is planted in every private input is found in no byte of a release."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from PIL import Image

from quant_pipeline.cli.remake import differences, recipe_request
from quant_pipeline.hub.fetch import former_revision, resolve_model
from quant_pipeline.release.recipe_file import read_recipe
from quant_pipeline.release.report.card import write_card
from quant_pipeline.release.report.page import write_report
from quant_pipeline.release.report.public import QUOTED_RULES, public_outcomes
from quant_pipeline.release.summary import findings_of
from quant_pipeline.schema import rules
from quant_pipeline.schema.facts import facts_of
from quant_pipeline.schema.findings import Finding, Outcome
from quant_pipeline.watch.entries import Watchlist
from tests.assets.helpers import invoke
from tests.data.helpers import stories, write_jsonl
from tests.data.test_images import model as model

CANARY = "xyzzy"
CARD = f"""---
license: other
license_link: /home/{CANARY}/LICENSE
datasets: [{CANARY}]
---
Tuned for {CANARY}. Serve it with `--reasoning-parser-plugin /home/{CANARY}/parser.py`.
"""


def files_with_the_canary(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    found = {str(path.relative_to(folder)): path.read_bytes() for path in files}
    return [name for name in found if CANARY.encode() in name.encode() + found[name]]


@pytest.mark.parametrize("stage", ["rehearsal", "dataset", "load_test", "tasks", "a_new_stage"])
def test_findings_and_engine_logs_are_not_quoted(tmp_path, request_, facts, stage):
    leaks = {"how_to_run": CANARY, "failing_dtypes": {"float32": CANARY}}
    facts["load_test"]["engines"]["transformers"] |= leaks
    findings = [Finding(id, "warning", *[CANARY] * 3) for id in rules.RULES.keys() - QUOTED_RULES]
    outcomes = {name: Outcome(own) for name, own in facts.items()}
    outcomes[stage] = Outcome(facts.get(stage, {}), {"enough_real_tokens": findings})
    own = [
        rules.FIRST_FORWARD.warning("config.json", "The source is float16."),
        rules.WEIGHTS_KEPT.warning("weights", f"OSError: /home/{CANARY}"),
    ]
    outcomes["export"] = Outcome(facts["export"], {"files_meet_contract": own})
    (folder := tmp_path / "compressed-tensors").mkdir()

    def write(outcomes):
        write_card(folder, request_, facts_of(outcomes), findings_of(outcomes))
        write_report(tmp_path / "report.html", request_, outcomes)
        return files_with_the_canary(tmp_path)

    assert len(write(outcomes)) == 2
    assert write(public_outcomes(outcomes)) == []
    assert "The source is float16." in (folder / "README.md").read_text()
    assert "calibration data was left out" in (tmp_path / "report.html").read_text()


@pytest.fixture(scope="module")
def private(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp(CANARY)
    model = shutil.copytree(model, folder / "model")
    for name in ("config.json", "tokenizer_config.json", "processor_config.json"):
        paths = {"_name_or_path": str(model), "train_file": f"{CANARY}.jsonl"}
        (model / name).write_text(json.dumps(json.loads((model / name).read_text()) | paths))
    for name in (f"{CANARY}.txt", "service-account.json", "train.py", "README_internal.txt"):
        (model / name).write_text(CANARY)
    for name, text in {"Readme.md": CARD, "LICENSE": "Terms.", "parser.py": ""}.items():
        (model / name).write_text(text)
    Image.new("RGB", (32, 32)).save(folder / f"{CANARY}.png")

    def chat(number, story):
        image = {"type": "image", "image": f"{CANARY}{'-missing' * (number == 1)}.png"}
        content = [image, {"type": "text", "text": f"{story} {CANARY}"}]
        answer = {"role": "assistant", "content": story, f"{CANARY}_key": CANARY}
        return {f"{CANARY}_chat": [{"role": "user", "content": content}, answer]}

    rows = [chat(number, str(story)) for number, story in enumerate(stories(48, words=8))]
    write_jsonl(folder / f"{CANARY}.jsonl", rows)
    return folder


@pytest.fixture(scope="module")
def run(private):
    options = ["--calibration", private / f"{CANARY}.jsonl", "--column", f"{CANARY}_chat"]
    options += ["--samples", 4, "--length", 256, "--method", "gptq", "--format", "fp8"]
    done = invoke("run", private / "model", *options, "--output", private / "out", "--json")
    assert done.exit_code == 0, done.output
    return done


@pytest.mark.slow
def test_a_release_holds_nothing_private_and_the_terminal_does(private, run):
    assert files_with_the_canary(private / "out") == []
    result = json.loads(run.stdout)
    checkpoint = Path(result["checkpoints"]["compressed-tensors"])
    assert (checkpoint / "LICENSE").exists() and (checkpoint / "parser.py").exists()
    assert "--reasoning-parser-plugin parser.py" in (checkpoint / "README.md").read_text()
    assert "enough-real-tokens" in (checkpoint / "README.md").read_text()
    assert f"README_internal.txt, service-account.json, train.py, {CANARY}.txt" in run.stderr
    assert not [one for one in result["findings"] if one["rule"].endswith("-kept")]


@pytest.mark.slow
def test_a_recipe_finds_the_data_and_column_by_their_aliases(private, run, tmp_path, monkeypatch):
    checkpoint = Path(json.loads(run.stdout)["checkpoints"]["compressed-tensors"])
    monkeypatch.chdir(private)
    _, options = recipe_request(read_recipe(checkpoint), checkpoint, None, {}, Watchlist())
    assert options.calibration == [str(private / f"{CANARY}.jsonl")]
    assert options.column == f"{CANARY}_chat"

    # An older recipe has the names themselves, and a revision that covers the stray files.
    older = yaml.safe_load((checkpoint / "recipe.yaml").read_text())
    older["revision"] = former_revision(str(private / "model"))
    older["options"] |= {"calibration": [f"{CANARY}.jsonl"], "column": options.column}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(older))
    model, again = recipe_request(read_recipe(tmp_path), tmp_path, None, {}, Watchlist())
    assert (model, again) == (resolve_model(str(private / "model")), options)
    assert model.revision != older["revision"]
    assert list(differences(read_recipe(tmp_path), model, None)) == []
