"""Finds a step's chain: the frozen request and the cache keys of the upstream artifacts."""

from dataclasses import replace
from typing import Any, cast

import dagster as dg

from quant_pipeline.assets.metadata import CHAIN
from quant_pipeline.assets.outcomes import RECORDED_TAG, REVISION_TAG
from quant_pipeline.assets.partitions import parse_partition
from quant_pipeline.errors import Refusal
from quant_pipeline.resources.dagster_private import materializations, tag_run
from quant_pipeline.stages.resolve import continue_request, pin_model, start_chain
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
    if from_this_run:
        return chain
    return replace(
        chain, request=continue_request(chain.request, options.given(), options.revision)
    )


def latest_chain(context: dg.AssetExecutionContext, asset: dg.AssetKey) -> Chain:
    """Return the chain of the asset's latest result, in the run's partition if it has one.

    The UI launches checks with no partition.
    """
    keys = [context.partition_key] if context.has_partition_key else None
    partition = dg.AssetRecordsFilter(asset, asset_partitions=keys)
    for record in context.instance.fetch_materializations(partition, limit=1).records:
        if record.asset_materialization and CHAIN in record.asset_materialization.metadata:
            return Chain.from_json(cast(Any, record.asset_materialization.metadata[CHAIN].value))
    raise Refusal(
        f"{asset.to_user_string()} has not been made for {keys[0] if keys else 'any partition'}.",
        "Select all five assets.",
    )
