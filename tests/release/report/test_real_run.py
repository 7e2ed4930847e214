"""The report, the card and `compare`, fed by a real run and seen in a real browser."""

import base64
import json
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from quant_pipeline.release.report.check_status import OF_ENGINES
from tests.assets.helpers import invoke
from tests.data.helpers import stories, write_jsonl
from tests.tiny_models import build_tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("real_pictures")]
NAME = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = build_tiny_model("llama", tmp_path_factory.mktemp("models") / NAME)
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    return folder


@pytest.fixture(scope="module")
def result(model):
    text = write_jsonl(model.parent / "text.jsonl", stories(16))
    options = ["--calibration", text, "--samples", 8, "--length", 64, "--method", "gptq"]
    done = invoke("run", model, *options, "--bits", 6, "--engine", "transformers,vllm", "--json")
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def test_the_report_in_a_browser(result):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 420, "height": 800})
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        page.goto(Path(result["report"]).as_uri())

        assert [url for url in requested if not url.startswith("data:")] == [page.url]
        assert page.inner_text("h1").startswith(NAME)
        assert f"{result['kl']:.4f}" in page.inner_text("#figures")
        assert page.locator(".tile").count() == 6
        assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True, True]
        assert page.locator("#engines .badge").all_inner_texts() == ["ran", "contract"]
        assert page.locator("#answers tr").count() > 1
        not_run = page.locator("#checks tr:has(.not-run, .unchecked)").evaluate_all(
            "rows => rows.map(r => r.id)"
        )
        assert not_run == [*OF_ENGINES, "serves_under_load"]
        assert page.evaluate("document.documentElement.scrollWidth") == 420


def test_the_stages_give_every_line_of_the_plots(result):
    page = Path(result["report"]).read_text()
    # Matplotlib leaves each label in its SVG as a comment.
    plots = "".join(
        base64.b64decode(encoded).decode() for encoded in re.findall(r'base64,([^"]*)', page)
    )
    for label in ("Error in the output", "fp8", "Predicted", "Chosen plan", "This checkpoint"):
        assert f"<!-- {label}" in plots


def test_the_card_and_compare_agree_with_the_run(model, result):
    card = Path(result["checkpoints"]["compressed-tensors"], "README.md").read_text()
    assert f"| KL, mean | {result['kl']:.4f} |" in card
    assert "license: mit" in card
    compared = json.loads(invoke("compare", model, "--json").stdout)
    assert (compared["kl"], compared["bits"]) == (result["kl"], result["bits"])
