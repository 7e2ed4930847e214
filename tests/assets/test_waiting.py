import json
import uuid
from collections import defaultdict

import dagster as dg
import pytest
from dagster._core.execution.plan.instance_concurrency_context import InstanceConcurrencyContext

from quant_pipeline.api import Options, Refusal, quantize
from quant_pipeline.calibration import calibrate
from quant_pipeline.hub import fetch
from quant_pipeline.instance import open_instance
from quant_pipeline.release import gate_command, publish
from quant_pipeline.resources.dagster_private import slot_holders
from quant_pipeline.resources.liveness import heartbeat
from quant_pipeline.store.artifacts import Store


@pytest.fixture
def busy(tmp_path, monkeypatch):
    """An instance whose only slot is held by another run."""
    monkeypatch.setenv("QUANT_PIPELINE_HOME", str(tmp_path))
    with open_instance() as instance:
        other = instance.add_run(dg.DagsterRun("quantize", str(uuid.uuid4())))
        instance.event_log_storage.set_concurrency_slots("gpu", 1)
        instance.event_log_storage.claim_concurrency_slot("gpu", other.run_id, "step")
        yield instance


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bits": 4}, r"4\.5"),
        ({"calibration": ["nope.jsonl"]}, "nope"),
        ({"engine": ["sglang"], "require_ran": True}, "not configured"),
    ],
)
def test_a_mistake_is_refused_without_waiting_for_the_slot(busy, model, options, cause):
    with pytest.raises(Refusal, match=cause):
        quantize(model, "nvfp4", Options(**options))


@pytest.mark.usefixtures("light_run")
def test_only_work_on_a_device_holds_a_slot(model, quick, tmp_path, monkeypatch):
    def watch(owner, name):
        def watched(*arguments, **options):
            held[name].add(bool(slot_holders(instance)))
            return function(*arguments, **options)

        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, watched)

    monkeypatch.setenv("QUANT_PIPELINE_HOME", str(tmp_path))
    entry = {"model": str(model), "format": "fp8", "command": "true", "output": "./out", **quick}
    (tmp_path / "watch.yaml").write_text(json.dumps({"models": [entry]}))
    held = defaultdict(set)
    for function in [(fetch, "fetch_model"), (Store, "_commit"), (publish, "deliver")]:
        watch(*function)
    for function in [(calibrate, "calibrate"), (gate_command, "_run")]:
        watch(*function)
    with open_instance() as instance:
        assert quantize(model, "fp8").status == "published" and not slot_holders(instance)
    assert held == {
        **{name: {False} for name in ("fetch_model", "_commit", "deliver")},
        **{name: {True} for name in ("calibrate", "_run")},
    }


def test_a_waiting_step_sleeps_between_tries(busy):
    run = busy.add_run(dg.DagsterRun("quantize", str(uuid.uuid4())))
    with heartbeat(busy, run.run_id), InstanceConcurrencyContext(busy, run) as slots:
        assert not slots.claim("gpu", "step")
        assert slots.interval_to_next_pending_claim_check() > 0


def test_a_step_that_joins_the_queue_just_after_the_slot_is_freed_gets_it(busy):
    events, (holder,) = busy.event_log_storage, slot_holders(busy)
    run = busy.add_run(dg.DagsterRun("quantize", str(uuid.uuid4())))
    events.free_concurrency_slots_for_run(holder)
    events.add_pending_step("gpu", run.run_id, "step", should_assign=False)
    assert not events.claim_concurrency_slot("gpu", run.run_id, "step").is_claimed
    with heartbeat(busy, run.run_id):
        assert events.claim_concurrency_slot("gpu", run.run_id, "step").is_claimed
