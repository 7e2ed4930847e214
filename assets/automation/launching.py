"""What the sensor and the schedule share: which targets need a run, and how to ask for one."""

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
    """One for each unfinished run. A second run could publish an older revision over a newer."""
    runs = _runs_tags(instance, dg.RunsFilter(statuses=UNFINISHED))
    return [tags[PARTITION_TAG] for tags in runs if PARTITION_TAG in tags]


def needs_run(instance: dg.DagsterInstance, store: Store, target: Target) -> bool:
    """Unless it is published, or these very inputs were refused or failed a check."""
    if is_settled(store, target):
        return False
    for tags in _runs_tags(instance, dg.RunsFilter(tags={PARTITION_TAG: key_of(target)})):
        status = tags.get(STATUS_TAG)
        # A publication by hand shows that whatever stopped the runs before it has been mended.
        if status in ("published", TRIAL) or tags.get(INPUTS_TAG) == target.inputs:
            return status not in ("refused", "failed")
    return True


def request_runs(
    instance: dg.DagsterInstance, targets: list[Target], keyed: bool = False
) -> list[dg.RunRequest]:
    """A schedule's requests need keys, which hold for one tick. A sensor's would hold for ever."""
    # Added at once, because a schedule can't ask for partitions as a sensor can.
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


def _runs_tags(instance: dg.DagsterInstance, which: dg.RunsFilter) -> list[Mapping[str, str]]:
    """Newest first."""
    return [record.dagster_run.tags for record in instance.get_run_records(which)]
