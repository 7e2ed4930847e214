"""A run follows the one order of steps, and reads the watch list only where it has to."""

import json
from types import SimpleNamespace

import pytest

from quant_pipeline.schema import steps
from quant_pipeline.schema.request import Request
from quant_pipeline.stages import pipeline
from quant_pipeline.store.chain import Chain
from quant_pipeline.watch import watchlist
from tests.assets.conftest import model as model
from tests.assets.conftest import quick as quick
from tests.assets.conftest import text as text
from tests.assets.helpers import invoke, json_lines
from tests.watch.conftest import watch as watch


def test_the_flow_is_shown_in_the_order_that_it_runs():
    assert tuple(pipeline.STAGES) == steps.STEPS


@pytest.mark.parametrize(("failing", "count"), [(None, 3), (steps.LOAD_TEST, 1), (steps.TASKS, 2)])
def test_an_asset_stops_at_its_first_failed_step(monkeypatch, failing, count):
    def stage_of(step):
        outcome = SimpleNamespace(passed=step is not failing)
        return lambda _, chain: [
            SimpleNamespace(stage=step.title, key=[*chain.keys], outcome=outcome)
        ]

    monkeypatch.setattr(pipeline, "STAGES", {step: stage_of(step) for step in steps.STEPS})
    chain = Chain(Request(model="org/model", revision="r", format="fp8"), "files")

    artifacts = pipeline.run_asset(None, chain, "engine_load_test")

    titles = ["Load test", "Tasks", "Publishing"][:count]
    assert [artifact.stage for artifact in artifacts] == titles
    assert artifacts[-1].key == titles[:-1]


def test_the_watch_list_is_read_at_the_start_and_at_the_gate(
    model, quick, watch, tmp_path, monkeypatch
):
    """The command also reads it once, to choose the formats and revision that it launches."""
    entry = {"model": str(model), "formats": "fp8", "output": str(tmp_path / "output"), **quick}
    watch(json.dumps({"models": [entry]}))
    running, reads, read = ["command"], [], watchlist.read_watchlist

    def noting_read(path):
        reads.append(running[-1])
        return read(path)

    def noting_step(step, stage):
        def run(services, chain):
            running.append(step.title)
            if step is steps.CALIBRATION:
                watch(json.dumps({"models": [entry | {"command": "false"}]}))
            return stage(services, chain)

        return run

    monkeypatch.setattr(watchlist, "read_watchlist", noting_read)
    stages = {step: noting_step(step, stage) for step, stage in pipeline.STAGES.items()}
    monkeypatch.setattr(pipeline, "STAGES", stages)

    (result,) = json_lines(invoke("run", model, "--json").stdout)

    # The second read resolves the request, before the first step.
    assert reads == ["command", "command", "Publishing"]
    # The gate that was added during the run applies to it.
    errors = [finding["rule"] for finding in result["findings"] if finding["severity"] == "error"]
    assert errors == ["gate-command"]
