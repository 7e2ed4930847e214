"""Finds a step's chain: the frozen request and the cache keys of the upstream artifacts."""

from typing import Any, cast

import dagster as dg

from quant_pipeline.assets.metadata import CHAIN
from quant_pipeline.assets.outcomes import RECORDED_TAG, REVISION_TAG
from quant_pipeline.assets.partitions import parse_partition
from quant_pipeline.errors import Refusal
from quant_pipeline.resources.dagster_private import materializations, tag_run
from quant_pipeline.stages.resolve import pin_model, refuse_conflicts, start_chain
from quant_pipeline.stages.services import Services
from quant_pipeline.store.chain import Chain


def chain_so_far(context: dg.AssetExecutionContext, services: Services) -> Chain:
    """Start a chain for the first asset, or return the chain that the upstream asset stored."""
    options = context.resources.options
    upstream = next(iter(context.assets_def.asset_deps[context.asset_key]), None)
    if upstream is None:
        model, format = parse_partition(context.partition_key)
        pinned = pin_model(services, model, options.revision, format)
        tag_run(context, {REVISION_TAG: pinned.revision})
        recorded = context.run.tags.get(RECORDED_TAG, "").split()
        return start_chain(services, pinned, format, options.given(), recorded)

    # Prefer this run's materialization, since another run may be using different options.
    from_this_run = materializations(context.instance, context.run.run_id).get(
        upstream.to_user_string()
    )
    chain = (
        Chain.from_json(from_this_run[CHAIN]) if from_this_run else latest_chain(context, upstream)
    )
    chain.refuse_if_failed(services.store)
    if not from_this_run:
        refuse_conflicts(chain.request, options.given(), options.revision)
    return chain


def latest_chain(context: dg.AssetExecutionContext, asset: dg.AssetKey) -> Chain:
    partition = dg.AssetRecordsFilter(asset, asset_partitions=[context.partition_key])
    for record in context.instance.fetch_materializations(partition, limit=1).records:
        if record.asset_materialization and CHAIN in record.asset_materialization.metadata:
            return Chain.from_json(cast(Any, record.asset_materialization.metadata[CHAIN].value))
    raise Refusal(
        f"{asset.to_user_string()} has not been made for {context.partition_key}.",
        "Select all five assets.",
    )
