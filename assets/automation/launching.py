"""Decides which targets need a run, and builds run requests for the sensor and the schedule."""

from collections.abc import Iterable, Mapping
from logging import Logger

import dagster as dg

from quant_pipeline.assets.jobs import console_level, run_config
from quant_pipeline.assets.outcomes import STATUS_TAG, TRIAL
from quant_pipeline.assets.partitions import MODELS, partition_key
from quant_pipeline.errors import Refusal
from quant_pipeline.resources.liveness import RUNNING
from quant_pipeline.store.artifacts import Store
from quant_pipeline.watch.reconcile import Target, is_settled

INPUTS_TAG = "quant-pipeline/inputs"
PARTITION_TAG = "dagster/partition"
UNFINISHED = [dg.DagsterRunStatus.QUEUED, dg.DagsterRunStatus.STARTING, *RUNNING]


def key_of(target: Target) -> str:
    return str(partition_key(target.model, target.format))


def launchable(targets: Iterable[Target], log: Logger) -> list[Target]:
    """Return the targets whose model can name a partition, and log a warning for the others."""
    kept = []
    for target in targets:
        try:
            key_of(target)
        except Refusal as refusal:
            log.warning(str(refusal))
        else:
            kept.append(target)
    return kept


def busy_partitions(instance: dg.DagsterInstance) -> list[str]:
    """Return the partition of each unfinished run.

    These must not get a second run, which could publish an older revision over a newer one.
    """
    runs = _runs_tags(instance, dg.RunsFilter(statuses=UNFINISHED))
    return [tags[PARTITION_TAG] for tags in runs if PARTITION_TAG in tags]


def needs_run(instance: dg.DagsterInstance, store: Store, target: Target) -> bool:
    """Return False if the target is published, or the same inputs were refused or failed before."""
    if is_settled(store, target):
        return False
    for tags in _runs_tags(instance, dg.RunsFilter(tags={PARTITION_TAG: key_of(target)})):
        status = tags.get(STATUS_TAG)
        # A later successful run, even a manual one, shows that earlier failures have been fixed.
        if status in ("published", TRIAL) or tags.get(INPUTS_TAG) == target.inputs:
            return status not in ("refused", "failed")
    return True


def request_runs(
    instance: dg.DagsterInstance, targets: list[Target], keyed: bool = False
) -> list[dg.RunRequest]:
    """Build a run request for each target, with a run key if `keyed`.

    A schedule needs run keys, which Dagster deduplicates within one tick. A sensor must not use
    them, because Dagster would never launch the same key again.
    """
    # The partitions are added directly, because only a sensor can request new partitions.
    instance.add_dynamic_partitions(MODELS, sorted({target.model for target in targets}))
    return [
        dg.RunRequest(
            partition_key=partition_key(target.model, target.format),
            run_key=key_of(target) if keyed else None,
            run_config=run_config({}, target.revision) | console_level("WARNING"),
            tags={INPUTS_TAG: target.inputs},
        )
        for target in targets
    ]


def _runs_tags(instance: dg.DagsterInstance, runs: dg.RunsFilter) -> list[Mapping[str, str]]:
    """Return the tags of each matching run, newest first."""
    return [record.dagster_run.tags for record in instance.get_run_records(runs)]
