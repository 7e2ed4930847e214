"""What the five assets share: how they are declared, and how a stage's result is reported."""

import logging
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import dagster as dg

from quant_pipeline.assets.jobs import GROUP
from quant_pipeline.assets.metadata import check_result, provenance
from quant_pipeline.assets.outcomes import REVISION_TAG, record_outcome, whereabouts
from quant_pipeline.assets.partitions import partitions
from quant_pipeline.assets.upstream import chain_so_far
from quant_pipeline.errors import Refusal
from quant_pipeline.findings import Outcome
from quant_pipeline.resources.gpu import POOL
from quant_pipeline.stages.chain import Chain
from quant_pipeline.stages.services import Services
from quant_pipeline.store.artifacts import Artifact
from quant_pipeline.store.errors import Unavailable

Stage = Callable[[Services, Chain], list[Artifact]]
# Metadata for the UI, from a chain and the artifacts of its newest stage, by their stage's name.
Describe = Callable[[Chain, Mapping[str, Artifact]], dict[str, Any]]

logger = logging.getLogger(__name__)


def stage_asset(
    checks: Mapping[str, str], after: dg.AssetsDefinition | None = None
) -> Callable[[Callable[..., dg.MaterializeResult]], dg.AssetsDefinition]:
    """Declare a partitioned asset with a blocking check for each name and description."""

    def declare(body: Callable[..., dg.MaterializeResult]) -> dg.AssetsDefinition:
        with warnings.catch_warnings(action="ignore", category=dg.PreviewWarning):
            # Unpartitioned, a check would let one format's pass hide another's failure.
            specs = [
                dg.AssetCheckSpec(
                    name,
                    asset=body.__name__,
                    description=description,
                    blocking=True,
                    partitions_def=partitions,
                )
                for name, description in checks.items()
            ]
            return dg.asset(
                deps=[after] if after else None,
                check_specs=specs,
                partitions_def=partitions,
                group_name=GROUP,
                pool=POOL,
                required_resource_keys={"options", "store", "hub", "gpu", "engines"},
            )(body)

    return declare


def run_stage(
    context: dg.AssetExecutionContext, stage: Stage, describe: Describe
) -> dg.MaterializeResult:
    """Run a stage for this partition. Its artifacts' findings become the asset's check results."""
    name = context.asset_key.to_user_string()
    context.instance.add_run_tags(context.run.run_id, whereabouts())
    started, cpu_started = time.monotonic(), _cpu_seconds()
    with _reporting_refusals(context):
        resources = context.resources
        services = Services(
            resources.store.open(), resources.hub, resources.gpu, resources.engines.launchers()
        )
        chain = chain_so_far(context, services)
        if not chain.keys:
            context.instance.add_run_tags(
                context.run.run_id, {REVISION_TAG: chain.request.revision}
            )
        artifacts = stage(services, chain)
    seconds, cpu_seconds = time.monotonic() - started, _cpu_seconds() - cpu_started

    chain = chain.extended(artifacts)
    failed = next((each for each in artifacts if not each.outcome.passed), None)
    if failed:
        error = next(each for each in failed.outcome.findings if each.severity == "error")
        # A failed rehearsal cost seconds and judges the request, not a checkpoint.
        record_outcome(
            context, "refused" if failed.stage == "rehearsal" else "failed", error.message
        )
    elif "release" in chain.keys:
        record_outcome(context, "published", artifacts[-1].url)
    reused = all(each.reused for each in artifacts)
    ending = "failed" if failed else "reused" if reused else f"{seconds:.0f} s"
    logger.info("%-9s %-23s %s", chain.request.format, name, ending)

    findings = _merged(artifacts).checks
    return dg.MaterializeResult(
        metadata={
            **describe(chain, {each.stage: each for each in artifacts}),
            **provenance(chain, artifacts[-1], reused, seconds, cpu_seconds),
        },
        data_version=dg.DataVersion(artifacts[-1].key),
        check_results=[
            check_result(spec.name, findings.get(spec.name))
            for spec in context.assets_def.check_specs
        ],
    )


@contextmanager
def _reporting_refusals(context: dg.AssetExecutionContext) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        passing = isinstance(refusal, Unavailable)
        if not passing:
            record_outcome(context, "refused", str(refusal))
        metadata = {"cause": refusal.cause, "fix": refusal.fix}
        raise dg.Failure(str(refusal), metadata, allow_retries=passing) from refusal


def _merged(artifacts: list[Artifact]) -> Outcome:
    merged = Outcome()
    for artifact in artifacts:
        for check, findings in artifact.outcome.checks.items():
            merged.checks.setdefault(check, []).extend(findings)
    return merged


def _cpu_seconds() -> float:
    """Of this process and the children that it has waited for."""
    return sum(os.times()[:4])
