import uuid

import dagster as dg
import pytest
from dagster._core.execution.plan.instance_concurrency_context import InstanceConcurrencyContext

from quant_pipeline.api import Options, Refusal, quantize
from quant_pipeline.instance import open_instance
from quant_pipeline.resources.liveness import heartbeat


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


def test_a_waiting_step_sleeps_between_tries(busy):
    run = busy.add_run(dg.DagsterRun("quantize", str(uuid.uuid4())))
    with heartbeat(busy, run.run_id), InstanceConcurrencyContext(busy, run) as slots:
        assert not slots.claim("gpu", "step")
        assert slots.interval_to_next_pending_claim_check() > 0
