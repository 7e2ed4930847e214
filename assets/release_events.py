"""Tells Dagster which release is current, when no run's own step does.

Every event of the last asset names the release that was current when it was written, even the event
of a trial or a failure. So Dagster is up to date if the latest event names the current release.
"""

from typing import Any

import dagster as dg

from quant_pipeline.assets.metadata import CHAIN
from quant_pipeline.assets.partitions import add_model, partition_key
from quant_pipeline.assets.result_metadata import describe_release, names_release
from quant_pipeline.assets.stage_metadata import ARTIFACTS, chain_up_to, describe_stage
from quant_pipeline.schema.facts import facts_of
from quant_pipeline.schema.request import Request
from quant_pipeline.schema.steps import ASSETS
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.chain import Chain
from quant_pipeline.store.releases import Release

RESULT = ASSETS[-1]


def shows_release(instance: dg.DagsterInstance, release: Release) -> bool:
    key = partition_key(release.model, release.format)
    latest = dg.AssetRecordsFilter(dg.AssetKey(RESULT), asset_partitions=[key])
    for record in instance.fetch_materializations(latest, limit=1).records:
        shown = record.asset_materialization.metadata if record.asset_materialization else {}
        expected = names_release(release)
        return {name: shown[name].value for name in expected if name in shown} == expected
    return False


def report_release(
    instance: dg.DagsterInstance, store: Store, release: Release, with_upstream: bool
) -> None:
    """Report a release as the last asset's result, and its stages as the results of the others."""
    keys = release.artifacts | {release.stage: release.key}
    chain = Chain(Request.from_stored(release.request), release.content, keys)
    why = f"Release {release.number} is current."
    if release.restores:
        why = f"Rolled back to release {release.restores}."
    add_model(instance, release.model)
    for asset in ARTIFACTS if with_upstream else ():
        instance.report_runless_asset_event(stage_event(store, chain, asset, why))
    metadata = describe_release(store, release)
    instance.report_runless_asset_event(_event(RESULT, chain, release.key, why, metadata))


def stage_event(
    store: Store, chain: Chain, asset: str, why: str, more: dict[str, Any] | None = None
) -> dg.AssetMaterialization:
    """Build the event of an asset before the last, from a chain that has gone beyond it."""
    chain = chain_up_to(asset, chain)
    facts = facts_of(chain.remaining_outcomes(store))
    metadata = describe_stage(asset, chain.request, facts) | (more or {})
    return _event(asset, chain, chain.keys.get(ARTIFACTS[asset][-1], ""), why, metadata)


def _event(
    asset: str, chain: Chain, version: str, why: str, metadata: dict[str, Any]
) -> dg.AssetMaterialization:
    metadata = metadata | {"revision": chain.request.revision}
    metadata[CHAIN] = dg.MetadataValue.json(chain.as_json())
    return dg.AssetMaterialization(
        asset,
        description=why,
        metadata=metadata,
        partition=partition_key(chain.request.model, chain.request.format),
        tags={"dagster/data_version": version} if version else None,
    )
