import time
import uuid

import dagster as dg
import pytest

from quant_pipeline.resources import liveness
from quant_pipeline.resources.dagster_private import write_value
from quant_pipeline.resources.liveness import free_dead_runs, heartbeat, oldest_live_start


@pytest.fixture
def instance():
    with dg.instance_for_test() as instance:
        yield instance


@pytest.fixture
def run_id(instance):
    """A started run that holds the pool's only slot."""
    run = instance.add_run(dg.DagsterRun("quantize", str(uuid.uuid4())))
    instance.report_dagster_event(dg.DagsterEvent("PIPELINE_START", run.job_name), run.run_id)
    instance.event_log_storage.set_concurrency_slots("gpu", 1)
    assert instance.event_log_storage.claim_concurrency_slot("gpu", run.run_id, "step").is_claimed
    return run.run_id


def test_a_live_run_keeps_its_slot_and_its_artifacts(instance, run_id):
    now = time.time()
    with heartbeat(instance, run_id):
        assert free_dead_runs(instance) == []
        assert oldest_live_start(instance) <= now
    assert free_dead_runs(instance) == []


@pytest.mark.parametrize(("silence", "dead"), [(60, False), (601, True)])
def test_another_machines_run_is_judged_by_its_silence(instance, run_id, silence, dead):
    note = {"machine": "other", "alive": time.time() - silence}
    write_value(instance, liveness._key(run_id), note)
    assert free_dead_runs(instance) == [run_id] * dead
    assert instance.get_run_by_id(run_id).is_failure == dead
    claim = instance.event_log_storage.claim_concurrency_slot("gpu", "next", "step")
    assert claim.is_claimed == dead
