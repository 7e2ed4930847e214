"""The job that copies a published release to its watched output. It needs no GPU."""

import dagster as dg

from quant_pipeline.assets.jobs import console_level
from quant_pipeline.assets.outcomes import record_outcome
from quant_pipeline.assets.progress_log import logging_progress
from quant_pipeline.errors import Refusal
from quant_pipeline.release.delivery.following import follow_pointer
from quant_pipeline.resources.liveness import heartbeat
from quant_pipeline.resources.store import StoreResource
from quant_pipeline.store.releases import current, publishing
from quant_pipeline.watch.watchlist import load_watchlist

# Its value is `FORMAT|MODEL`, like a partition key.
DELIVERY_TAG = "quant-pipeline/delivers"


class Delivery(dg.Config):
    model: str
    format: str


@dg.op
def deliver_current_release(
    context: dg.OpExecutionContext, config: Delivery, store: StoreResource
) -> None:
    """Deliver whichever release is current now, to the output that the watch list gives now."""
    artifacts, name = store.open(), (config.model, config.format)
    try:
        with (
            heartbeat(context.instance, context.run.run_id),
            logging_progress(context.log.info),
            publishing(artifacts, *name),
        ):
            release = current(artifacts, *name)
            url = release and follow_pointer(artifacts, release, load_watchlist())
            if not (release and url):
                cause = f"{config.model} in {config.format} has no release, or no watched output."
                raise Refusal(cause, "See `quant-pipeline list` and `list --watched`.")
    except Refusal as refusal:
        record_outcome(context, None, str(refusal))
        raise dg.Failure(str(refusal), allow_retries=False) from None
    context.log.info(f"Release {release.number} is in {url}.")


@dg.job(
    name="deliver",
    description="Copy a watched model's current release to its output.",
    executor_def=dg.in_process_executor,
    # If Dagster has to bind the resource itself, it warns whenever the definitions are loaded.
    resource_defs={"store": StoreResource()},
    # An output may be in use, so it goes ahead of the runs that are queued.
    run_tags={"dagster/priority": "1"},
)
def deliver_job() -> None:
    deliver_current_release()


def delivery_request(
    store_url: str, model: str, format: str, tags: dict[str, str]
) -> dg.RunRequest:
    config = {deliver_current_release.name: {"config": {"model": model, "format": format}}}
    resources = {"store": {"config": {"url": store_url}}}
    return dg.RunRequest(
        job_name=deliver_job.name,
        run_config={"ops": config, "resources": resources} | console_level("WARNING"),
        tags=tags | {DELIVERY_TAG: f"{format}|{model}"},
    )
