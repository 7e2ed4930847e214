"""Where a step gets its request and its inputs' keys."""

import dagster as dg

from quant_pipeline.assets.metadata import CHAIN
from quant_pipeline.assets.outcomes import REVISION_TAG
from quant_pipeline.assets.partitions import parse_partition
from quant_pipeline.errors import Refusal
from quant_pipeline.stages.chain import Chain
from quant_pipeline.stages.freeze import pin_model, refuse_conflicts, start_chain
from quant_pipeline.stages.services import Services


def chain_so_far(context: dg.AssetExecutionContext, services: Services) -> Chain:
    """The first asset freezes the request. The others continue the chain of the one upstream."""
    options = context.resources.options
    upstream = next(iter(context.assets_def.asset_deps[context.asset_key]), None)
    if upstream is None:
        model, format = parse_partition(context.partition_key)
        pinned = pin_model(services.hub, model, options.revision, format)
        context.instance.add_run_tags(context.run.run_id, {REVISION_TAG: pinned.revision})
        return start_chain(services.hub, model, pinned.revision, format, options.given())

    materialization = _in_this_run(context, upstream)
    made_earlier = materialization is None
    materialization = materialization or _latest(context, upstream)
    chain = Chain.from_json(materialization.metadata[CHAIN].value)  # type: ignore[arg-type]
    chain.refuse_if_failed(services.store)
    if made_earlier:
        refuse_conflicts(chain.request, options.given(), options.revision)
    return chain


def _in_this_run(
    context: dg.AssetExecutionContext, asset: dg.AssetKey
) -> dg.AssetMaterialization | None:
    """Comes first, because another run may be working on the partition with other options."""
    events = context.instance.all_logs(
        context.run.run_id, of_type=dg.DagsterEventType.ASSET_MATERIALIZATION
    )
    made = (event.asset_materialization for event in events)
    return next((each for each in made if each and each.asset_key == asset), None)


def _latest(context: dg.AssetExecutionContext, asset: dg.AssetKey) -> dg.AssetMaterialization:
    partition = dg.AssetRecordsFilter(asset, asset_partitions=[context.partition_key])
    for record in context.instance.fetch_materializations(partition, limit=1).records:
        if record.asset_materialization and CHAIN in record.asset_materialization.metadata:
            return record.asset_materialization
    raise Refusal(
        f"{asset.to_user_string()} has not been made for {context.partition_key}.",
        "Select all five assets.",
    )
