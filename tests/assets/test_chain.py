"""The whole chain on a tiny model. The tests share a store, and so each other's finished work."""

import json
import signal
from pathlib import Path
from unittest.mock import Mock

import dagster as dg
import pytest
import yaml

from quant_pipeline.api import Options, check, passed, quantize
from quant_pipeline.assets.jobs import quantize_job, run_config
from quant_pipeline.assets.outcomes import MESSAGE_TAG, STATUS_TAG
from quant_pipeline.assets.partitions import add_model, partition_key
from quant_pipeline.assets.release_events import shows_release
from quant_pipeline.definitions import defs
from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.export import checkpoint
from quant_pipeline.hub import fetch
from quant_pipeline.instance import open_instance
from quant_pipeline.preflight.rehearsal import rehearse
from quant_pipeline.release import publish
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.releases import current
from tests.assets.helpers import ASSETS, as_flags, invoke, invoke_without_torch, json_lines
from tests.tiny_models import build_tiny_model


@pytest.fixture(scope="module")
def published(model, quick):
    done = invoke("run", model, "--format", "FP8", *as_flags(quick), "--json")
    assert done.exit_code == 0, done.stderr
    (line,) = json_lines(done.stdout)
    return line


@pytest.fixture
def new_model(tmp_path):
    """Other weights under the same config, which needs no second rehearsal."""
    return build_tiny_model("llama", tmp_path / "model", seed=sum(tmp_path.name.encode()))


def materialize(model, format, assets=ASSETS, options=None):
    """A run as the UI launches it."""
    with open_instance() as instance:
        add_model(instance, str(model))
        return defs.resolve_job_def(quantize_job.name).execute_in_process(
            run_config(options or {}),
            instance,
            partition_key=partition_key(str(model), format),
            asset_selection=[dg.AssetKey(name) for name in assets],
            raise_on_error=False,
        )


def test_a_run_publishes_and_says_what_it_made(model, published):
    assert (published["status"], published["format"]) == ("published", "fp8")
    assert published["engines"] == {"transformers": "ran"}
    assert list(published["seconds"]) == ASSETS
    assert published["bits"] == pytest.approx(8, abs=0.01)
    assert 0 < published["kl"] < 0.15
    assert published["bytes"] < published["source_bytes"]
    assert current(Store(), str(model), "fp8").checkpoints == published["checkpoints"]
    folder = Path(published["checkpoints"]["compressed-tensors"])
    assert "fp8" in (folder / "README.md").read_text()
    assert "<html" in Path(published["report"]).read_text()
    assert passed(check(folder, ["transformers"], source=model))


def test_a_command_line_run_is_in_the_history_with_the_checks_that_it_made(model, published):
    with open_instance() as instance:
        run = instance.get_run_by_id(published["run_id"])
        events = instance.all_logs(run.run_id, dg.DagsterEventType.ASSET_CHECK_EVALUATION)
    assert run.is_success and run.tags[STATUS_TAG] == "published"
    assert run.tags["dagster/partition"] == f"fp8|{model}"
    checks = [event.dagster_event.asset_check_evaluation_data for event in events]
    declared = {check.name for asset in defs.assets for check in asset.check_specs}
    assert declared - {check.check_name for check in checks} == {
        *("loss_is_finite", "budget_holds", "serves_under_load", "required_engines_ran"),
        *("tasks_recover", "answers_keep_their_length", "passes_the_watch_lists_gates"),
    }
    assert all(check.passed for check in checks)


def test_checks_that_are_launched_alone_give_their_stored_verdicts(model, published):
    with open_instance() as instance:
        key = dg.AssetCheckKey(dg.AssetKey("engine_load_test"), "within_quality_limit")
        run = defs.resolve_job_def("quantize").get_subset(
            asset_selection=set(), asset_check_selection={key}
        )
        done = run.execute_in_process(instance=instance, partition_key=f"fp8|{model}")
    assert [check.passed for check in done.get_asset_check_evaluations()] == [True]
    assert not done.get_asset_materialization_events()


def test_a_repeated_command_redoes_nothing_and_imports_no_torch(model, quick, published):
    done = invoke_without_torch("run", model, "--format", "fp8", *as_flags(quick), "--json")
    (again,) = json_lines(done.stdout)
    assert again["reused"] == ASSETS
    assert again["checkpoints"] == published["checkpoints"]


def test_the_closing_table(model, quick, published):
    shown = invoke("run", model, "--format", "fp8", *as_flags(quick)).stdout
    folder = published["checkpoints"]["compressed-tensors"]
    for text in ("published", "757.1 kB", "8.00", f"{published['kl']:.4f}", "transformers: ran"):
        assert text in shown
    assert f"transformers serve {folder}" in shown


@pytest.mark.usefixtures("light_run")
def test_a_run_says_which_release_it_replaces_and_how_it_differs(new_model, quick, published):
    words = ["run", new_model, "--format", "fp8", *as_flags(quick)]
    first = json_lines(invoke(*words, "--json").stdout)[0]
    done = invoke(*words, "--layer", "attention=none")
    change = "--layer attention=none (was not set)"
    assert f"will replace release 1  {change}" in done.stderr
    assert f"replaces: release 1 (8.00 bits, KL {first['kl']:.4f}), with {change}" in done.stdout
    again = json_lines(invoke(*words, "--layer", "attention=none", "--json").stdout)[0]
    assert first["replaces"] is again["replaces"] is None
    with open_instance() as instance:
        assert shows_release(instance, current(Store(), str(new_model), "fp8"))


def test_output_is_a_copy_that_replaces_only_an_earlier_copy(model, quick, published, tmp_path):
    result = quantize(model, "fp8", Options(**quick), output=tmp_path)
    config = Path(result.checkpoints["compressed-tensors"], "config.json")
    assert config == tmp_path / "fp8/compressed-tensors/config.json"
    config.write_text("changed by the user")
    with pytest.raises(Refusal, match=r"config\.json in .* has been changed"):
        quantize(model, "fp8", Options(**quick), output=tmp_path)
    config.unlink()
    quantize(model, "fp8", Options(**quick), output=tmp_path)
    assert "quantization_config" in json.loads(config.read_text())

    (tmp_path / "fp8/notes.txt").write_text("mine")
    done = invoke("run", model, "--format", "fp8", "--output", tmp_path)
    assert done.exit_code == 2 and "notes.txt" in done.stderr


@pytest.mark.usefixtures("light_run")
def test_a_failed_check_stops_its_partition_for_good_and_no_other(
    new_model, quick, published, monkeypatch
):
    pack = checkpoint._quantized_tensors

    def pack_with_a_wrong_scale(layout, contents, *arguments):
        tensors, name = pack(layout, contents, *arguments), "model.layers.0.mlp.down_proj"
        # The rehearsal's twin has a folder of its own, and is left alone.
        is_model = Path(contents.inventory.config.name_or_path) == new_model
        if is_model and contents.spec.format == "fp8" and f"{name}.weight_scale" in tensors:
            tensors[f"{name}.weight_scale"] = tensors[f"{name}.weight_scale"] * 16
        return tensors

    datasets = Store().root / "artifacts/dataset"
    before = {*datasets.iterdir()}
    monkeypatch.setattr(checkpoint, "_quantized_tensors", pack_with_a_wrong_scale)
    done = invoke("run", new_model, "--format", "fp8,nvfp4", *as_flags(quick), "--json")
    broken, sound = json_lines(done.stdout)
    assert (done.exit_code, broken["status"], sound["status"]) == (1, "failed", "published")
    assert list(broken["seconds"]) == ASSETS[:4]
    assert "Failed fp8" in done.stderr
    assert Path(broken["report"]).exists()
    # The formats share their tokens.
    assert {*datasets.iterdir()} == before

    downstream = materialize(new_model, "fp8", ["engine_load_test"])
    assert not downstream.success
    assert "export failed its checks" in downstream.dagster_run.tags[MESSAGE_TAG]
    assert current(Store(), str(new_model), "fp8") is None


def test_a_downstream_run_continues_the_frozen_request(model, quick, published):
    assert materialize(model, "fp8", ASSETS[:2], quick).success
    continued = materialize(model, "fp8", ASSETS[2:])
    assert continued.success
    (made,) = continued.asset_materializations_for_node("engine_load_test")
    assert made.metadata["artifact"].value == str(Path(published["report"]).parent)
    assert made.metadata["verdict/transformers"].value == "ran"

    trial = materialize(model, "fp8", ASSETS[4:], {"trial": True})
    assert trial.dagster_run.tags[STATUS_TAG] == "trial"

    changed = materialize(model, "fp8", ASSETS[2:], {"method": "gptq"}).dagster_run.tags
    assert changed[STATUS_TAG] == "refused"
    assert changed[MESSAGE_TAG].endswith(" In run config, --method is `method`.")
    never_made = materialize(model, "mxfp8", ASSETS[2:]).dagster_run.tags
    assert "calibrated_model has not been made" in never_made[MESSAGE_TAG]


@pytest.mark.usefixtures("light_run")
def test_a_watched_pointer_moves_only_through_the_gates(
    new_model, quick, published, tmp_path, monkeypatch
):
    def watch(**settings):
        entry = {"model": str(new_model), "format": "fp8", **quick, **settings}
        (tmp_path / "watch.yaml").write_text(yaml.safe_dump({"models": [entry]}))
        monkeypatch.setenv("QUANT_PIPELINE_WATCHLIST", str(tmp_path / "watch.yaml"))

    watch(command=["false"], tp=2)
    trial = quantize(new_model, "fp8", Options(tp=1))
    assert trial.checkpoints and trial.trial
    stopped = quantize(new_model, "fp8", Options(tp=1, promote=True))
    assert (stopped.status, stopped.checkpoints) == ("failed", {})
    assert current(Store(), str(new_model), "fp8") is None

    watch(command=["true"])
    watched = quantize(new_model, "fp8")
    # The files are the trial's. Its load test isn't, since a watched model requires `ran`.
    assert (
        watched.status == "published"
        and not watched.trial
        and "exported_checkpoint" in watched.reused
    )
    assert current(Store(), str(new_model), "fp8").checkpoints == watched.checkpoints


def test_a_typo_saved_during_a_run_is_named_and_leaves_no_verdict(
    model, quick, published, tmp_path, monkeypatch
):
    """A broken list may be meant to watch the model, so the run can't be a release or a trial."""

    def save_a_typo_first(*arguments):
        (tmp_path / "watch.yaml").write_text("models: []\nmodles: []")
        return assemble(*arguments)

    (tmp_path / "watch.yaml").write_text("models: []")
    monkeypatch.setenv("QUANT_PIPELINE_WATCHLIST", str(tmp_path / "watch.yaml"))
    assemble = publish._assemble
    monkeypatch.setattr(publish, "_assemble", save_a_typo_first)
    run = materialize(model, "fp8", options=quick).dagster_run
    assert run.is_failure and STATUS_TAG not in run.tags
    assert "line 2: there is no setting 'modles'" in run.tags[MESSAGE_TAG]


@pytest.mark.slow
@pytest.mark.usefixtures("light_run")
def test_a_budget_refuses_only_the_formats_that_it_cannot_fit(model, quick):
    refused = materialize(model, "fp8", options=quick | {"bits": 6})
    assert refused.dagster_run.tags[STATUS_TAG] == "refused"
    (verdict,) = refused.get_asset_check_evaluations()
    assert (verdict.check_name, verdict.passed) == ("request_is_feasible", False)

    first = quantize(model, "nvfp4", Options(**quick, bits=6))
    assert first.status == "published" and 4.5 < first.bits <= 6
    shared = [Store().root / "artifacts" / stage for stage in ("scores", "original")]
    before = [set(folder.iterdir()) for folder in shared]
    second = quantize(model, "nvfp4", Options(**quick, bits=7))
    assert first.bits < second.bits <= 7
    assert "calibrated_model" in second.reused
    assert all(before) and [set(folder.iterdir()) for folder in shared] == before


@pytest.mark.parametrize(
    ("error", "status", "exit_code"),
    [(Unavailable("The hub is down.", "Wait."), "refused", 2), (OSError("It broke."), "failed", 1)],
)
def test_a_passing_error_leaves_no_verdict_to_stop_a_retry(
    new_model, quick, published, monkeypatch, error, status, exit_code
):
    def fetch_model(ref):
        raise error

    monkeypatch.setattr(fetch, "fetch_model", fetch_model)
    done = invoke("run", new_model, "--format", "fp8", *as_flags(quick), "--json")
    (line,) = json_lines(done.stdout)
    assert (done.exit_code, line["status"]) == (exit_code, status)
    assert error.args[0] in done.stderr and "Traceback" not in done.stderr
    with open_instance() as instance:
        assert STATUS_TAG not in instance.get_run_by_id(line["run_id"]).tags


def test_no_weights_are_fetched_before_the_rehearsal_passes(model, monkeypatch):
    def calibrate(*arguments):
        raise AttributeError("attention_type")

    monkeypatch.setattr(rehearse, "calibrate", calibrate)
    monkeypatch.setattr(fetch, "fetch_model", lambda ref: pytest.fail("weights were fetched"))
    done = invoke("run", model, "--format", "mxfp4")
    assert done.exit_code == 2
    assert "rehearsal" in done.stderr and "attention_type" in done.stderr


def test_an_interrupt_ends_the_command(new_model, quick, published, monkeypatch):
    def fetch_model(ref):
        raise KeyboardInterrupt

    monkeypatch.setattr(fetch, "fetch_model", fetch_model)
    done = invoke("run", new_model, "--format", "fp8,nvfp4", *as_flags(quick), "--json")
    assert done.exit_code == 130 and "Aborted" in done.stderr
    assert done.stdout == ""


def test_the_callers_signal_handlers_are_restored(model, quick, published):
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)  # As in a shell's background job.
    on_term = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        quantize(model, "fp8", Options(**quick))
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        assert signal.getsignal(signal.SIGINT) == signal.SIG_IGN
    finally:
        signal.signal(signal.SIGINT, before)
        signal.signal(signal.SIGTERM, on_term)


def test_a_thread_that_cannot_start_is_a_lack_of_memory(model, quick, published, monkeypatch):
    error = RuntimeError("can't start new thread")
    monkeypatch.setattr("quant_pipeline.resources.liveness.repeating", Mock(side_effect=error))
    with pytest.raises(Refusal, match=r"out of memory.*ulimit"):
        quantize(model, "fp8", Options(**quick))


def test_published_files_are_read_only_and_repaired_if_truncated(model, quick, published):
    def is_stored():
        listed = json_lines(invoke("list", model, "--json").stdout)
        return next(release["stored"] for release in listed if release["format"] == "fp8")

    (folder,) = published["checkpoints"].values()
    assert not any(file.stat().st_mode & 0o222 for file in Path(folder).iterdir())
    weights = Path(folder, "model.safetensors")
    whole = weights.read_bytes()
    weights.chmod(0o644)
    weights.write_bytes(whole[:1000])
    assert not is_stored()
    (folder,) = quantize(model, "fp8", Options(**quick)).checkpoints.values()
    assert is_stored() and Path(folder, "model.safetensors").read_bytes() == whole
