"""Stands in for Dagster's daemon, on a real instance and store.

The sensors, the schedule and the `deliver` job are the real ones. In place of quantizing, a
`quantize` run publishes a few bytes, and it reports nothing to the assets.
"""

import time
import uuid
from contextlib import contextmanager

import dagster as dg
import pytest

from quant_pipeline.assets.automation import new_releases, nightly
from quant_pipeline.assets.outcomes import MESSAGE_TAG, STATUS_TAG
from quant_pipeline.assets.partitions import parse_partition
from quant_pipeline.definitions import defs
from quant_pipeline.errors import Refusal
from quant_pipeline.hub.fetch import ModelRef, content_digest
from quant_pipeline.release.delivery.outputs import deliver
from quant_pipeline.resources.store import StoreResource
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.releases import publish
from quant_pipeline.watch.recipes import RECIPE, freeze_request, moves_pointer
from quant_pipeline.watch.watchlist import load_watchlist
from tests.store.helpers import facts, writes


class Daemon:
    """Evaluates ticks and records their runs, which the test then ends as it likes."""

    def __init__(self, instance):
        self.instance, self.cursors, self.active, self.requests = instance, {}, [], {}
        self.seconds_skipped = 0
        self.shared = {
            "repository_def": defs.get_repository_def(),
            "resources": {"store": StoreResource()},
        }

    def wait(self, seconds):
        self.seconds_skipped += seconds

    def tick(self, sensor=new_releases):
        """Return the partition of each run that was launched, or `deliver PARTITION`."""
        cursor, reference = self.cursors.get(sensor.name), self.instance.get_ref()
        with dg.build_sensor_context(
            cursor=cursor, instance_ref=reference, **self.shared
        ) as context:
            result = sensor.evaluate_tick(context)
        self.cursors[sensor.name] = result.cursor
        return self.launch(result.run_requests)

    def night(self):
        with dg.build_schedule_context(self.instance, **self.shared) as context:
            return self.launch(nightly.evaluate_tick(context).run_requests)

    def launch(self, requests):
        for request in requests:
            run = dg.DagsterRun(
                job_name=request.job_name or "quantize",
                run_id=str(uuid.uuid4()),
                run_config=request.run_config,
                tags=request.tags,
                status=dg.DagsterRunStatus.STARTED,
            )
            self.active.append(self.instance.add_run(run))
            self._report(run, "PIPELINE_START")
            if run.job_name == "quantize":
                self.requests[run.run_id] = _frozen_request(run)
        return sorted(
            each.tags.get("dagster/partition") or f"deliver {each.tags['quant-pipeline/delivers']}"
            for each in requests
        )

    def finish(self, status="published"):
        """End every run. No status stands for a crash."""
        while self.active:
            run = self.active.pop()
            try:
                if status == "published":
                    self.work(run)
                    self._report(run, "PIPELINE_SUCCESS")
                    continue
            except (Refusal, dg.Failure):  # A broken list or a blocked output leaves no status.
                pass
            else:
                tags = {STATUS_TAG: status, MESSAGE_TAG: "<Why>"} if status else {}
                self.instance.add_run_tags(run.run_id, tags)
            self.instance.report_run_failed(run)

    def work(self, run, dies_before_publishing=False):
        if run.job_name == "deliver":
            defs.resolve_job_def("deliver").execute_in_process(run.run_config)
            return
        store, request = Store(), self.requests[run.run_id]
        if not moves_pointer(request, load_watchlist().entry_for(request.model, request.format)):
            return
        identity = request.model_dump(include={"model", "revision", "format", *RECIPE})
        checkpoint = store.build("release", identity, writes(repr(identity).encode()))
        if request.output:
            deliver(store, request, checkpoint, facts()["layouts"])
        if not dies_before_publishing:
            content = content_digest(ModelRef(request.model, request.revision))
            publish(store, request, content, checkpoint, {}, facts())

    def shown(self, partition, asset="engine_load_test"):
        """Return the metadata of an asset's latest event."""
        latest = dg.AssetRecordsFilter(dg.AssetKey(asset), asset_partitions=[partition])
        (record,) = self.instance.fetch_materializations(latest, limit=1).records
        return {name: each.value for name, each in record.asset_materialization.metadata.items()}

    def _report(self, run, event):
        self.instance.report_dagster_event(dg.DagsterEvent(event, run.job_name), run.run_id)


def _frozen_request(run):
    model, format = parse_partition(run.tags["dagster/partition"])
    pinned = ModelRef(model, run.run_config["resources"]["options"]["config"]["revision"])
    return freeze_request(pinned, format, {}, load_watchlist().entry_for(model, format))


@contextmanager
def new_daemon():
    now = time.time
    with dg.instance_for_test() as instance, pytest.MonkeyPatch.context() as patch:
        daemon = Daemon(instance)
        patch.setattr(time, "time", lambda: now() + daemon.seconds_skipped)
        yield daemon


@pytest.fixture
def daemon(hub):
    with new_daemon() as daemon:
        yield daemon
