"""The real UI and daemon, in headless Chromium."""

import shutil
import sys
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from quant_pipeline.assets.partitions import add_model
from quant_pipeline.instance import open_instance
from tests.assets.helpers import running_ui
from tests.servers import wait_for

PATIENCE_MS = 120_000
NO_BACKGROUND_TRAFFIC = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
]


@contextmanager
def chromium():
    program = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=NO_BACKGROUND_TRAFFIC)
        yield browser
        browser.close()


@contextmanager
def ui_page(folder, model):
    """With an empty home that knows `model`."""
    expect.set_options(timeout=PATIENCE_MS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANT_PIPELINE_HOME", str(folder))
        patch.setenv("QUANT_PIPELINE_SENSOR_SECONDS", "10")
        with open_instance() as instance:
            add_model(instance, str(model))
        program = [sys.executable, "-m", "quant_pipeline"]
        with chromium() as browser, running_ui(program, folder / "ui.log") as url:
            # Wide enough for the graph to show each asset's checks.
            context = browser.new_context(base_url=url, viewport={"width": 2500, "height": 1200})
            context.set_default_timeout(PATIENCE_MS)
            context.route(
                lambda to: not to.startswith("http://127.0.0.1:"), lambda route: route.abort()
            )
            yield context.new_page()


def finished_runs(page, count):
    """Wait for a launch that brings the history to `count` runs, and return them, newest first."""
    with open_instance() as instance:
        wait_for(lambda: instance.get_runs_count() == count)
        page.goto("about:blank")  # The pages poll, and would slow the runs.

        def finished():
            runs = [run for run in instance.get_runs() if run.is_finished]
            return runs if len(runs) == count else None

        return wait_for(finished, seconds=1800, pause=0.5)


def metadata(page):
    """The newest result's rows, by their keys."""
    page.goto("/assets/engine_load_test?view=events")
    page.get_by_text("Verdicts").wait_for()
    rows = page.locator("tr", has=page.locator("td")).all_inner_texts()
    return {key.strip(): value.strip() for key, _, value in (row.partition("\t") for row in rows)}


def latest_verdict(page, asset, check):
    page.goto(f"/assets/{asset}?view=checks&checkDetail={check}")
    page.get_by_text("Evaluation result").wait_for()
    return page.locator("body").inner_text().partition("Evaluation result")[2].split()[0]
