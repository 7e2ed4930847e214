"""The UI in a real browser. The tests share one UI and one history, and run in this order.

A newcomer backfills two formats from Lineage, without config, and looks for the result. Then come
runs that are refused, give a poor checkpoint, lack an engine or are a trial.
"""

import json
import re
from pathlib import Path

import dagster as dg
import pytest
from playwright.sync_api import expect

from quant_pipeline.assets.partitions import DEMO_MODEL
from quant_pipeline.assets.release_events import shows_release
from quant_pipeline.fs.home import home
from quant_pipeline.instance import open_instance
from quant_pipeline.schema.steps import STEPS
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.releases import all_current, current
from tests.assets.browser import finished_runs, latest_verdict, metadata, ui_page
from tests.assets.helpers import ASSETS, as_flags, invoke, json_lines
from tests.servers import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("real_pictures")]
LOCATION = "/locations/quant-pipeline"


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


def test_the_log_shows_progress(page, runs):
    page.goto(f"/runs/{runs[-1].run_id}?logs=done")
    progress = re.compile(r": \d+ of \w+ \w+ done")
    expect(page.get_by_text(progress).first).to_be_visible()
    with open_instance() as instance:
        log = "\n".join(event.message for event in instance.all_logs(runs[-1].run_id))
    assert progress.search(log) and "did not yield" not in log


def test_the_result_comes_first_rounded_and_with_units(page):
    rows = [*metadata(page).items()]
    (_, result), (_, path), (_, size), (_, kl), (_, verdicts), (_, serve) = rows[:6]
    assert result.startswith("Published") and Path(path, "config.json").exists()
    assert re.fullmatch(r"[\d.]+ [kM]B, from [\d.]+ [kM]B, at \d\.\d\d bits per weight", size)
    assert re.fullmatch(r"0\.\d{4} nats per token", kl)
    assert (verdicts, serve) == ("transformers: ran", f"transformers serve {path}")


def test_the_formats_are_compared_in_a_table_and_a_plot(page):
    assert re.search(r"(?s)KL.*nvfp4.*4\.50.*fp8.*8\.00", metadata(page)["Formats compared"])
    page.locator("tr", has_text="Size against KL").get_by_text("Show Markdown").click()
    expect(page.get_by_role("dialog").get_by_alt_text("size against KL")).to_be_visible()


def test_the_formats_kl_is_in_view_on_a_laptop(page):
    page.set_viewport_size({"width": 1280, "height": 800})
    metadata(page)
    box = page.get_by_text("KL, mean").bounding_box()
    page.set_viewport_size({"width": 2500, "height": 1200})
    assert box["x"] + box["width"] < 1280


def test_the_filled_editor_is_where_the_docs_say(page):
    page.goto("/asset-groups")
    page.get_by_text("engine_load_test").first.wait_for()
    button = page.get_by_role("button", name="Materialize all")
    expect(button).to_be_enabled()
    button.locator("xpath=following::button[1]").click()
    page.get_by_text("Open launchpad").click()
    expect(page.get_by_role("dialog").locator(".CodeMirror").last).to_contain_text("calibration:")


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


@pytest.fixture(scope="module")
def refused(page, model):
    """Launch a refused run from the config editor. Return it, the editor and checks' states."""
    page.goto(f"{LOCATION}/jobs/quantize/playground")
    # Until the partitions arrive, with their sort button, the box is a stand-in that drops text.
    page.get_by_role("img", name="sort_by_alpha").wait_for()
    page.get_by_placeholder("Partition").fill(f"mxfp8|{model}")
    page.get_by_role("menuitem", name=f"mxfp8|{model}", exact=True).click()
    page.get_by_text("method", exact=True).first.click()
    page.get_by_text("The engines that must serve the checkpoint").first.wait_for()
    editor = page.locator("body").inner_text()

    config = {"resources": {"options": {"config": {"engine": "vllm", "bits": 5, "max_kl": 1}}}}
    edit = "(one, text) => one.CodeMirror.setValue(text)"
    page.locator(".CodeMirror").first.evaluate(edit, json.dumps(config))
    expect(page.get_by_text("No errors")).to_be_visible()
    page.get_by_role("button", name="Launch Run").click()
    run = finished_runs(page, 3)[0]

    states = {}
    for asset in ASSETS[:2]:
        checks = [name for step in STEPS if step.asset == asset for name in step.checks]
        page.goto(f"/assets/{asset}?view=checks")
        for name in checks:
            page.get_by_text(name, exact=True).first.wait_for()
        lines = page.locator("body").inner_text().splitlines()
        states |= {
            name: next(one for one in lines[lines.index(name) :] if one != name) for name in checks
        }
    return run, editor, states


@pytest.fixture
def run(model, quick):
    def run(*words):
        (result,) = json_lines(invoke("run", model, *as_flags(quick), *words, "--json").stdout)
        return result

    return run


def test_the_editor_describes_its_fields_and_takes_one_value_for_a_list(refused):
    run, editor, _ = refused
    assert "engine: ''" in editor and "mixed-precision" in editor
    assert run.run_config["resources"]["options"]["config"]["engine"] == "vllm"


def test_dagster_lists_the_checks_that_a_refused_run_never_reached_as_failed(refused):
    run, _, states = refused
    assert {*states.values()} == {"Failed"}
    with open_instance() as instance:
        (event,) = instance.all_logs(run.run_id, dg.DagsterEventType.ASSET_CHECK_EVALUATION)
    assert event.dagster_event.asset_check_evaluation_data.check_name == "request_is_feasible"


def test_a_refusal_names_config_keys(page, refused):
    page.goto(f"/runs/{refused[0].run_id}?logs=type%3ASTEP_FAILURE")
    hint = "In run config, --bits is `bits` and --max-kl is `max_kl`."
    expect(page.get_by_text(hint).first).to_be_visible()


def test_a_poor_checkpoint_has_a_warning_here_and_in_the_report(page, run):
    result = run("--format", "mxfp4")
    latest_verdict(page, "engine_load_test", "within_quality_limit")
    expect(page.get_by_role("img", name="warning_outline").first).to_be_visible()
    expect(page.get_by_text("A warning, which blocks nothing")).to_be_visible()
    assert metadata(page)["Result"] == "Published, with 1 warning"
    page.set_content(Path(result["report"]).read_text())
    expect(page.locator("header .badge")).to_have_text("warning")
    expect(page.locator("#warnings")).to_contain_text("answers differ visibly")


def test_nothing_passes_that_was_not_asked_or_done(page, run):
    assert run("--format", "fp8", "--engine", "trtllm")["engines"] == {"trtllm": "contract"}
    for check in ("required_engines_ran", "agrees_with_reference", "serves_under_load"):
        assert latest_verdict(page, "engine_load_test", check) == "Skipped"


def test_a_watched_model_with_other_options_is_a_trial(page, run, model, tmp_path, monkeypatch):
    # Only this process gets the list, so that the daemon launches nothing.
    (tmp_path / "watch.yaml").write_text(
        json.dumps({"models": [{"model": str(model), "formats": "fp8"}]})
    )
    monkeypatch.setenv("QUANT_PIPELINE_WATCHLIST", str(tmp_path / "watch.yaml"))
    run("--format", "fp8", "--engine", "trtllm")
    shown = metadata(page)
    assert shown["Result"].startswith("Trial") and shown["published"] == "false"


def test_a_second_engine_that_is_not_installed_fails_no_check(page, run):
    run("--format", "nvfp4", "--engine", "transformers,trtllm", "--layer", "attention=none")
    assert latest_verdict(page, "engine_load_test", "generates_with_default_options") == "Skipped"
    shown = metadata(page)
    assert "nvfp4 mix" in shown["Formats compared"] and shown["Replaces"].startswith("release 1")


def test_a_rollback_shows_the_restored_release(page, model):
    (restored,) = json_lines(invoke("rollback", model, "--format", "nvfp4", "--json").stdout)
    with open_instance() as instance:
        wait_for(lambda: shows_release(instance, current(Store(), str(model), "nvfp4")), pause=1)
    shown = metadata(page)
    assert shown["Result"] == "Rolled back to release 1"
    assert shown["KL"] == f"{restored['facts']['kl']:.4f} nats per token"
    assert restored["key"] in shown["report"] and restored["key"] in shown["Serve on transformers"]
    # The withdrawn release's passes are not shown as the restored one's.
    assert latest_verdict(page, "engine_load_test", "within_quality_limit") == "Not"


def test_executing_the_checks_alone_reports_them_again(page):
    with open_instance() as instance:
        count = instance.get_runs_count()
    page.goto("/assets/engine_load_test?view=checks")
    page.get_by_role("button", name="Execute all").click()
    assert finished_runs(page, count + 1)[0].is_success
    assert latest_verdict(page, "engine_load_test", "generates_with_default_options") == "Passed"


def test_automation_shows_a_mistake_or_an_unusable_model_without_a_hover(page):
    def is_on_the_sensors_page(text):
        page.goto(f"{LOCATION}/sensors/watch_list_trouble")
        page.get_by_text("Fails while the watch list is broken").wait_for()
        return text in page.locator("body").inner_text()

    listed = "models:\n  - model: /absent\n    formats: fp8\n"
    (home() / "watch.yaml").write_text(listed + "    bitz: 4\n")
    wait_for(lambda: is_on_the_sensors_page("line 4: there is no setting 'bitz' here."), pause=5)
    (home() / "watch.yaml").write_text(listed)
    wait_for(lambda: is_on_the_sensors_page("/absent (line 2 of the watch list): There"), pause=5)
    page.goto("/automation")
    expect(page.get_by_role("img", name="warning", exact=True)).to_have_count(1)
