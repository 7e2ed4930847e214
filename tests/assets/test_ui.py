"""A newcomer backfills two formats from Lineage, without config, and looks for the result."""

import re
from pathlib import Path

import dagster as dg
import pytest
from playwright.sync_api import expect

from quant_pipeline.assets.partitions import DEMO_MODEL
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.releases import all_current
from tests.assets.browser import finished_runs, metadata, ui_page
from tests.tiny_models import build_tiny_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Deep enough for calibration to take some seconds."""
    return build_tiny_model("llama", tmp_path_factory.mktemp("deep"), num_hidden_layers=8)


@pytest.fixture(scope="module")
def page(model, tmp_path_factory):
    with ui_page(tmp_path_factory.mktemp("home"), model) as page:
        yield page


def choose(page, offered, chosen):
    """Fill in the dialog's first empty dimension."""
    dialog = page.get_by_role("dialog")
    dialog.get_by_text("Select a partition or create one").first.click()
    page.get_by_role("menuitem", name=offered).wait_for()
    for name in chosen:
        page.get_by_role("menuitem", name=f"{name} {name}", exact=True).click()
    dialog.get_by_text("Launch runs to materialize").click()


@pytest.fixture(scope="module", autouse=True)
def runs(page, model):
    page.goto("/asset-groups")
    page.get_by_text("engine_load_test").first.wait_for()
    page.get_by_role("button", name="Materialize all").click()
    choose(page, offered="int4_awq", chosen=["fp8", "nvfp4"])
    choose(page, offered=DEMO_MODEL, chosen=[model])
    page.get_by_role("button", name="Launch backfill").click()
    return finished_runs(page, 2)


def test_both_are_published_and_their_checks_pass(page, runs, model):
    assert {run.status for run in runs} == {dg.DagsterRunStatus.SUCCESS}, [run.tags for run in runs]
    assert [release.format for release in all_current(Store(), str(model))] == ["fp8", "nvfp4"]
    page.goto("/asset-groups")
    # The others are skipped: no budget, task or gate was asked for.
    totals = {
        "calibration_dataset": "5 / 5",
        "calibrated_model": "3 / 3",
        "mixed_precision_search": "1 / 3",
        "exported_checkpoint": "4 / 4",
        "engine_load_test": "4 / 9",
    }
    for asset, total in totals.items():
        verdict = page.locator(f'a[href="/assets/{asset}?view=checks"]')
        expect(verdict).to_have_text(f"{total} Passed")


def test_the_runs_are_listed_under_their_backfill(page, runs):
    page.goto(f"/runs/b/{runs[0].tags['dagster/backfill']}?tab=runs")
    for run in runs:
        expect(page.get_by_text(run.run_id[:8]).first).to_be_visible()


def test_the_log_has_the_layers_done_and_the_time_left(page, runs):
    page.goto(f"/runs/{runs[0].run_id}?logs=Calibrating")
    progress = re.compile(r"Calibrating: [1-7] of 8 layers done, about \d+ (s|min) left")
    expect(page.get_by_text(progress).first).to_be_visible()


def test_the_result_comes_first_rounded_and_with_units(page):
    rows = [*metadata(page).items()]
    (_, result), (_, path), (_, size), (_, kl), (_, verdicts), (_, serve) = rows[:6]
    assert result.startswith("Published") and Path(path, "config.json").exists()
    assert re.fullmatch(r"[\d.]+ [kM]B, from [\d.]+ MB, at \d\.\d\d bits a weight", size)
    assert re.fullmatch(r"0\.\d{4} nats a token", kl)
    assert (verdicts, serve) == ("transformers: ran", f"transformers serve {path}")


def test_the_formats_are_compared_in_a_table_and_a_plot(page):
    assert re.search(r"(?s)KL.*nvfp4.*4\.50.*fp8.*8\.00", metadata(page)["Formats compared"])
    page.locator("tr", has_text="Size against KL").get_by_text("Show Markdown").click()
    expect(page.get_by_role("dialog").get_by_alt_text("size against KL")).to_be_visible()


def test_the_report_opens_and_reads_well_on_a_phone(page):
    folder = Path(metadata(page)["Checkpoint, compressed-tensors"]).parent
    with page.expect_popup() as opened:
        page.get_by_role("link", name="http://127.0.0.1").first.click()
    report = opened.value
    expect(report.locator("#engines pre")).to_contain_text(f"cd {folder} && transformers serve ./")
    report.set_viewport_size({"width": 390, "height": 800})
    overflows = "one => one.getBoundingClientRect().right > 390 || one.scrollWidth > 390"
    assert not report.evaluate(f"[...document.querySelectorAll('body *')].some({overflows})")
    report.close()
