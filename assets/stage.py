"""What the five assets share: how they are declared, and how a stage's result is reported."""

import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import dagster as dg
import psutil

from quant_pipeline import rules
from quant_pipeline.assets.jobs import GROUP
from quant_pipeline.assets.metadata import check_result, provenance
from quant_pipeline.assets.outcomes import forget_copied_outcome, record_outcome
from quant_pipeline.assets.partitions import partitions
from quant_pipeline.assets.upstream import chain_so_far
from quant_pipeline.devices.faults import explain_machine_faults
from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.findings import Finding
from quant_pipeline.progress import announce
from quant_pipeline.resources.gpu import POOL
from quant_pipeline.result import Status
from quant_pipeline.stages.chain import Chain
from quant_pipeline.stages.dataset import FEASIBLE
from quant_pipeline.stages.services import Services
from quant_pipeline.steps import STEPS
from quant_pipeline.store.artifacts import Artifact, Store

Events = Iterator[dg.MaterializeResult | dg.AssetCheckResult]
Stage = Callable[[Services, Chain], list[Artifact]]
# An asset's metadata, from the chain as its stage left it.
Describe = Callable[[Store, Chain], dict[str, Any]]


def stage_asset(
    after: dg.AssetsDefinition | None = None,
) -> Callable[[Callable[..., Events]], dg.AssetsDefinition]:
    """Declare a partitioned asset with a blocking check for each of its steps' checks."""

    def declare(body: Callable[..., Events]) -> dg.AssetsDefinition:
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
                for step in STEPS
                if step.asset == body.__name__
                for name, description in step.checks.items()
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


def run_stage(context: dg.AssetExecutionContext, stage: Stage, describe: Describe) -> Events:
    """Run a stage for this partition. Its artifacts' findings become the asset's check results."""
    checks = [spec.name for spec in context.assets_def.check_specs]
    forget_copied_outcome(context)
    started, cpu_started = time.monotonic(), _cpu_seconds()
    try:
        with explain_machine_faults():
            services = _services(context)
            chain = chain_so_far(context, services)
            artifacts = stage(services, chain)
            seconds, cpu_seconds = time.monotonic() - started, _cpu_seconds() - cpu_started
            chain = chain.extended(artifacts)
            metadata = describe(services.store, chain)
    except Refusal as refusal:
        passing = isinstance(refusal, Unavailable)
        record_outcome(context, None if passing else "refused", str(refusal))
        if not passing and FEASIBLE in checks:
            yield check_result(
                FEASIBLE, [rules.REQUEST.error(context.partition_key, refusal.cause, refusal.fix)]
            )
        reason = {"cause": refusal.cause, "fix": refusal.fix}
        raise dg.Failure(str(refusal), reason, allow_retries=passing) from refusal

    last = artifacts[-1]
    _record_ending(context, last)
    # The gates are only a verdict, and are judged anew each time.
    made = [each for each in artifacts if each.stage != "gates"]
    reused = all(each.reused for each in made)
    ending = "failed" if not last.outcome.passed else "reused" if reused else f"{seconds:.0f} s"
    announce(chain.request.format, context.asset_key.to_user_string(), ending)
    yield dg.MaterializeResult(
        metadata=metadata | provenance(chain, made[-1], reused, seconds, cpu_seconds),
        data_version=dg.DataVersion(made[-1].key),
        check_results=[check_result(check, _findings(artifacts, check)) for check in checks],
    )


def _services(context: dg.AssetExecutionContext) -> Services:
    given = context.resources
    return Services(given.store.open(), given.hub, given.gpu, given.engines.launchers())


def _record_ending(context: dg.AssetExecutionContext, last: Artifact) -> None:
    """A stage stops at the first artifact that fails, so only its last can end the run."""
    if errors := [each for each in last.outcome.findings if each.severity == "error"]:
        # A failed rehearsal cost seconds, and judges the request rather than a checkpoint.
        status: Status = "refused" if last.stage == "rehearsal" else "failed"
        passing = all(error.rule == rules.RESOURCES.id for error in errors)
        record_outcome(context, None if passing else status, errors[0].message)
    elif last.stage == "gates":
        record_outcome(context, "published", "Every check passed.")


def _findings(artifacts: list[Artifact], check: str) -> list[Finding] | None:
    found = [each.outcome.checks[check] for each in artifacts if check in each.outcome.checks]
    return list(dict.fromkeys(finding for each in found for finding in each)) if found else None


def _cpu_seconds() -> float:
    """Of this process and all below it, such as ranks, which the fork server waits for."""
    seconds = sum(os.times()[:4])
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            seconds += sum(child.cpu_times()[:4])
    return seconds
