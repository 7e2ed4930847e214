"""Decides whether a run that is due may start now, and builds its request."""

import time
from dataclasses import dataclass, field

import dagster as dg
from pydantic import BaseModel

from quant_pipeline.assets.delivery_job import DELIVERY_TAG, delivery_request
from quant_pipeline.assets.jobs import console_level, quantize_job, run_config
from quant_pipeline.assets.outcomes import CRASHED, MESSAGE_TAG, STATUS_TAG
from quant_pipeline.assets.partitions import add_model, partition_key
from quant_pipeline.fs.digests import value_digest
from quant_pipeline.resources.liveness import RUNNING
from quant_pipeline.store.releases import Release
from quant_pipeline.watch.entries import Watchlist
from quant_pipeline.watch.survey import Stuck
from quant_pipeline.watch.targets import Target

INPUTS_TAG = "quant-pipeline/inputs"
PARTITION_TAG = "dagster/partition"
# The tag that names the model and format of each job's runs.
NAME_TAGS = {"quantize": PARTITION_TAG, "deliver": DELIVERY_TAG}
UNFINISHED = [dg.DagsterRunStatus.QUEUED, dg.DagsterRunStatus.STARTING, *RUNNING]
PROMPT_ATTEMPTS = 3
FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 60, 6 * 3600


class Memory(BaseModel):
    """What one tick passes to the next. Losing it only makes inspections and retries come early."""

    # The fingerprints of the releases that were found in order, from the longest ago.
    verified: list[str] = []
    # For each difference that is still open, a digest of what was tried and the number of runs.
    attempts: dict[str, tuple[str, int]] = {}


def backoff_seconds(attempts: int) -> float:
    """Return how long to wait after this many runs in a row have left a difference open."""
    if attempts < PROMPT_ATTEMPTS:
        return 0
    return min(FIRST_WAIT_SECONDS << (attempts - PROMPT_ATTEMPTS), LONGEST_WAIT_SECONDS)


@dataclass
class Launches:
    """Collects one tick's run requests, and the reasons for which other runs are held back."""

    instance: dg.DagsterInstance
    watchlist: Watchlist
    memory: Memory
    stuck_before: list[Stuck]
    # A schedule can launch only one job, so it leaves deliveries to the sensor.
    delivers: bool
    requests: list[dg.RunRequest] = field(default_factory=list)
    stuck: list[Stuck] = field(default_factory=list)

    def __post_init__(self) -> None:
        records = self.instance.get_run_records(dg.RunsFilter(statuses=UNFINISHED))
        runs = [record.dagster_run.tags for record in records]
        self._active = {
            job: [tags[tag] for tags in runs if tag in tags] for job, tag in NAME_TAGS.items()
        }
        self._verdicts = {stuck.inputs: stuck for stuck in self.stuck_before if stuck.inputs}

    def is_busy(self, job: str, model: str, format: str) -> bool:
        return _name(model, format) in self._active[job]

    def may_quantize(self, target: Target, inputs: str, is_late: bool) -> bool:
        # A second run of a partition could publish an older revision over a newer one.
        if self.is_busy("quantize", target.model, target.format):
            return False
        if verdict := self._verdicts.get(inputs):
            self.stuck.append(verdict)
            return False
        return not is_late and self._may_start("quantize", target.model, target.format, inputs)

    def quantize(self, target: Target, inputs: str) -> None:
        # The partition is added directly, because only a sensor can request a new one.
        add_model(self.instance, target.model)
        request = dg.RunRequest(
            job_name=quantize_job.name,
            partition_key=partition_key(target.model, target.format),
            # A schedule needs a run key. Dagster would never launch a sensor's same key twice.
            run_key=None if self.delivers else inputs,
            run_config=run_config({}, target.revision) | console_level("WARNING"),
            tags={INPUTS_TAG: inputs},
        )
        self._launch(request, target.model, target.format, inputs)

    def deliver(self, store_url: str, release: Release, inputs: str) -> None:
        name = (release.model, release.format)
        is_free = self.delivers and not self.is_busy("deliver", *name)
        if is_free and self._may_start("deliver", *name, inputs):
            self._launch(delivery_request(store_url, *name, {INPUTS_TAG: inputs}), *name, inputs)

    def forget_attempts(self, job: str, model: str, format: str) -> None:
        self.memory.attempts.pop(f"{job}|{_name(model, format)}", None)

    def _may_start(self, job: str, model: str, format: str, inputs: str) -> bool:
        """Return whether there is room for a run, and the last one like it is no reason to wait."""
        has_room = len(self._active[job]) < self.watchlist.max_active_runs
        attempts = self._attempts(job, model, format, inputs)
        if not (has_room or attempts):
            return False
        for record in self.instance.get_run_records(dg.RunsFilter(tags={INPUTS_TAG: inputs}), 1):
            run = record.dagster_run
            message = run.tags.get(MESSAGE_TAG) or CRASHED
            stuck = Stuck(model=model, format=format, message=message, from_run=job == "quantize")
            if run.tags.get(STATUS_TAG) in ("refused", "failed"):
                stuck.inputs = inputs
            elif attempts and run.status == dg.DagsterRunStatus.CANCELED:
                stuck.message = "Its run was canceled. Save the watch list to launch it again."
            elif time.time() >= (record.end_time or 0) + backoff_seconds(attempts):
                break
            elif run.is_success:
                stuck.message = "Its runs succeed, but their result isn't seen from this machine."
            self.stuck.append(stuck)
            return False
        return has_room

    def _attempts(self, job: str, model: str, format: str, inputs: str) -> int:
        tried, count = self.memory.attempts.get(f"{job}|{_name(model, format)}", ("", 0))
        return count if tried == self._attempt_key(inputs) else 0

    def _attempt_key(self, inputs: str) -> str:
        # Saving the watch list starts the count again, since a typo in it may have failed the runs.
        return value_digest([inputs, self.watchlist.stamp])[:10]

    def _launch(self, request: dg.RunRequest, model: str, format: str, inputs: str) -> None:
        job, name = str(request.job_name), _name(model, format)
        count = self._attempts(job, model, format, inputs) + 1
        self.memory.attempts[f"{job}|{name}"] = (self._attempt_key(inputs), count)
        self._active[job].append(name)
        self.requests.append(request)


def _name(model: str, format: str) -> str:
    return f"{format}|{model}"
