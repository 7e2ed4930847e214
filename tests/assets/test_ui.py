"""The real UI and daemon, driven by headless Chromium."""

import shutil
import sys

import dagster as dg
import pytest
from playwright.sync_api import expect, sync_playwright

from quant_pipeline.assets.partitions import DEMO_MODEL, add_model
from quant_pipeline.definitions import defs
from quant_pipeline.instance import open_instance
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.releases import all_current
from tests.assets.helpers import running_ui
from tests.servers import wait_for

pytestmark = pytest.mark.slow

PATIENCE_MS = 300_000
NO_BACKGROUND_TRAFFIC = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
]


@pytest.fixture
def ui(model, tmp_path, monkeypatch):
    monkeypatch.setenv("QUANT_PIPELINE_HOME", str(tmp_path / "home"))
    with open_instance() as instance:
        add_model(instance, str(model))
    with running_ui([sys.executable, "-m", "quant_pipeline"], tmp_path / "ui.log") as url:
        yield url


@pytest.fixture
def page(ui):
    chromium = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=NO_BACKGROUND_TRAFFIC)
        # Wide enough for the graph to show each asset's checks.
        page = browser.new_page(base_url=ui, viewport={"width": 2500, "height": 900})
        page.set_default_timeout(PATIENCE_MS)
        page.route(lambda url: not url.startswith(ui), lambda route: route.abort())
        yield page
        browser.close()


def choose(page, offered, chosen):
    """Fill in the dialog's first empty dimension."""
    dialog = page.get_by_role("dialog")
    dialog.get_by_text("Select a partition or create one").first.click()
    page.get_by_role("menuitem", name=offered).wait_for()
    for name in chosen:
        page.get_by_role("menuitem", name=f"{name} {name}", exact=True).click()
    dialog.get_by_text("Launch runs to materialize").click()


def test_a_newcomer_backfills_two_formats_without_config(page, model):
    page.goto("/asset-groups")
    page.get_by_text("engine_load_test").first.wait_for()
    page.get_by_role("button", name="Materialize all").click()
    choose(page, offered="int4_awq", chosen=["fp8", "nvfp4"])
    choose(page, offered=DEMO_MODEL, chosen=[model])
    page.get_by_role("button", name="Launch backfill").click()

    with open_instance() as instance:
        wait_for(instance.get_backfills)
        page.goto("about:blank")  # The graph polls, and would slow the runs.

        def finished():
            runs = [run for run in instance.get_runs() if run.is_finished]
            return runs if len(runs) == 2 else None

        runs = wait_for(finished, seconds=1800, pause=2)
    assert {run.status for run in runs} == {dg.DagsterRunStatus.SUCCESS}, [run.tags for run in runs]
    assert [release.format for release in all_current(Store(), str(model))] == ["fp8", "nvfp4"]

    page.goto("/asset-groups")
    for asset in defs.assets:
        count = len(list(asset.check_specs))
        verdict = page.locator(f'a[href="/assets/{asset.key.to_user_string()}?view=checks"]')
        expect(verdict).to_have_text(f"{count} / {count} Passed", timeout=PATIENCE_MS)
