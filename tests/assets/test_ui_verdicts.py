"""What the UI says of runs that are refused, poor, on trial or short of an engine."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from quant_pipeline.fs.home import home
from quant_pipeline.steps import STEPS
from tests.assets.browser import finished_runs, latest_verdict, metadata, ui_page
from tests.assets.helpers import ASSETS, as_flags, invoke, json_lines
from tests.servers import wait_for

pytestmark = pytest.mark.slow
LOCATION = "/locations/quant-pipeline"


@pytest.fixture(scope="module")
def page(model, tmp_path_factory):
    with ui_page(tmp_path_factory.mktemp("home"), model) as page:
        yield page


@pytest.fixture(scope="module", autouse=True)
def refused(page, model):
    """The first run of all, from the config editor: what that showed, and each check's state."""
    page.goto(f"{LOCATION}/jobs/quantize/playground")
    # Until the partitions arrive, with their sort button, the box is a stand-in that drops text.
    page.get_by_role("img", name="sort_by_alpha").wait_for()
    page.get_by_placeholder("Partition").fill(f"fp8|{model}")
    page.get_by_role("menuitem", name=f"fp8|{model}", exact=True).click()
    page.get_by_text("method", exact=True).first.click()
    page.get_by_text("Engines to serve on").first.wait_for()
    editor = page.locator("body").inner_text()

    config = {"resources": {"options": {"config": {"engine": "vllm", "bits": 5, "max_kl": 1}}}}
    edit = "(one, text) => one.CodeMirror.setValue(text)"
    page.locator(".CodeMirror").first.evaluate(edit, json.dumps(config))
    expect(page.get_by_text("No errors")).to_be_visible()
    page.get_by_role("button", name="Launch Run").click()
    (run,) = finished_runs(page, 1)

    states = {}
    for asset in ASSETS:
        checks = [name for step in STEPS if step.asset == asset for name in step.checks]
        page.goto(f"/assets/{asset}?view=checks")
        page.get_by_text(checks[-1]).first.wait_for()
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
    assert "engine: ''" in editor and "mean bits a weight" in editor
    assert run.run_config["resources"]["options"]["config"]["engine"] == "vllm"


def test_a_refusal_is_one_failure_and_the_rest_did_not_run(refused):
    states = dict(refused[2])
    assert states.pop("request_is_feasible") == "Failed"
    assert {*states.values()} == {"Execution Failed"}


def test_a_refusal_names_config_keys(page, refused):
    page.goto(f"/runs/{refused[0].run_id}?logs=type%3ASTEP_FAILURE")
    expect(page.get_by_text("`bits` and `max_kl` each choose the plan").first).to_be_visible()
    expect(page.get_by_text("--bits")).to_have_count(0)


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


def test_automation_says_what_each_does_and_where_the_watch_list_is_wrong(page):
    (home() / "watch.yaml").write_text(
        "models:\n  - model: /absent\n    formats: fp8\n    bitz: 4\n"
    )
    for kind, name, said in (
        ("sensors", "dead_runs", "Fails runs whose process has died"),
        ("sensors", "demo_model", "Adds a small demo model"),
        ("sensors", "webhook", "Posts each publication"),
        ("schedules", "nightly", "Runs what is listed and not published"),
        ("sensors", "new_releases", "Launches each listed format"),
    ):
        page.goto(f"{LOCATION}/{kind}/{name}")
        expect(page.get_by_text(said)).to_be_visible()

    def latest_tick_says_it():
        page.reload()
        page.get_by_text("0 runs requested").first.hover()
        page.get_by_text("No models are watched").or_(mistake).first.wait_for()
        return mistake.count()

    mistake = page.get_by_text("line 4: there is no setting 'bitz' here. Did you mean bits?")
    wait_for(latest_tick_says_it, pause=5)
