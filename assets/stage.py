"""What the five assets share: how they are declared, and how a stage's result is reported."""

import inspect
import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import dagster as dg
import psutil

from quant_pipeline import rules
from quant_pipeline.assets.config_keys import with_config_keys
from quant_pipeline.assets.jobs import GROUP, quantize_job
from quant_pipeline.assets.metadata import DESCRIPTIONS, check_result, provenance
from quant_pipeline.assets.outcomes import TRIAL, TYPED_TAG, forget_copied_outcome, record_outcome
from quant_pipeline.assets.partitions import partitions
from quant_pipeline.assets.progress_log import logging_progress
from quant_pipeline.assets.upstream import chain_so_far, latest_chain
from quant_pipeline.devices.faults import explain_machine_faults
from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.findings import Outcome
from quant_pipeline.hub.fetch import left_behind
from quant_pipeline.progress import announce
from quant_pipeline.report.verdicts import findings_of_check, verdict_of
from quant_pipeline.resources.dagster_private import (
    allow_unreported_checks,
    list_under_job,
    withdraw_unreported_checks,
)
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
Reword = Callable[[str], str]
# A training run's folder may hold thousands of files.
MOST_NAMED = 200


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
            asset = dg.AssetSpec(
                body.__name__,
                deps=[after] if after else None,
                description=inspect.getdoc(body),
                group_name=GROUP,
                partitions_def=partitions,
            )
            return dg.multi_asset(
                specs=[asset],
                check_specs=specs,
                # Only then may a check go unreported.
                can_subset=True,
                pool=POOL,
                required_resource_keys={"options", "store", "hub", "gpu", "engines"},
            )(body)

    return declare


def run_stage(context: dg.AssetExecutionContext, stage: Stage, describe: Describe) -> Events:
    """Run a stage for this partition. Its artifacts' findings become the asset's check results."""
    forget_copied_outcome(context)
    allow_unreported_checks()
    list_under_job(context, quantize_job.name)
    reword = (lambda text: text) if TYPED_TAG in context.run.tags else with_config_keys
    if not context.selected_asset_keys:
        yield from _repeat_checks(context, reword)
        return
    started, cpu_started = time.monotonic(), _cpu_seconds()
    try:
        with explain_machine_faults(), logging_progress(context.log.info):
            services = _services(context)
            chain = chain_so_far(context, services)
            if context.asset_key.to_user_string() == STEPS[0].asset:
                _log_left_behind(context, chain)
            artifacts = stage(services, chain)
            seconds, cpu_seconds = time.monotonic() - started, _cpu_seconds() - cpu_started
            chain = chain.extended(artifacts)
            metadata, outcomes = describe(services.store, chain), chain.outcomes(services.store)
    except Refusal as refusal:
        yield from _refuse(context, type(refusal), reword(refusal.cause), reword(refusal.fix))
    except Exception:
        withdraw_unreported_checks(context, [])
        raise

    last = artifacts[-1]
    _record_ending(context, last, reword)
    # These two only record what happened, and the gates are judged anew each time.
    made = [each for each in artifacts if each.stage not in ("gates", "delivery")]
    reused = all(each.reused for each in made)
    ending = "failed" if not last.outcome.passed else "reused" if reused else f"{seconds:.0f} s"
    announce(chain.request.format, context.asset_key.to_user_string(), ending)
    results = [*_check_results(context, chain, outcomes, reword)]
    if not last.outcome.passed:
        withdraw_unreported_checks(context, results)
    yield dg.MaterializeResult(
        metadata=metadata | provenance(chain, made[-1], reused, seconds, cpu_seconds),
        data_version=dg.DataVersion(made[-1].key),
        check_results=results,
    )
    if not last.outcome.passed and not any(map(_blocks, results)):
        raise dg.Failure("A check that this run didn't select has failed.", allow_retries=False)


def _log_left_behind(context: dg.AssetExecutionContext, chain: Chain) -> None:
    """This is logged and not stored as a finding, since these files are in no stage's key."""
    if names := left_behind(chain.model):
        more = f", and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
        listed = f"{', '.join(names[:MOST_NAMED])}{more}"
        announce(chain.request.format, "left out of the release", listed)
        context.log.info(f"No loader reads these files, so the release leaves them out: {listed}")


def _blocks(result: dg.AssetCheckResult) -> bool:
    return not result.passed and result.severity == dg.AssetCheckSeverity.ERROR


def _repeat_checks(context: dg.AssetExecutionContext, reword: Reword) -> Events:
    """Checks are made with their asset. Launched alone, they give their stored verdicts."""
    asset = next(iter(context.selected_asset_check_keys)).asset_key
    try:
        chain = latest_chain(context, asset)
        outcomes = chain.outcomes(context.resources.store.open())
    except Refusal as refusal:
        withdraw_unreported_checks(context, [])
        raise dg.Failure(str(refusal), allow_retries=False) from None
    yield from _check_results(context, chain, outcomes, reword)


def _refuse(context: dg.AssetExecutionContext, kind: type, cause: str, fix: str) -> Events:
    passing = issubclass(kind, Unavailable)
    record_outcome(context, None if passing else "refused", f"{cause} {fix}")
    results = []
    if not passing and any(key.name == FEASIBLE for key in context.selected_asset_check_keys):
        reason = rules.REQUEST.error(context.partition_key, cause, fix)
        results.append(check_result(FEASIBLE, "failed", [reason]))
    withdraw_unreported_checks(context, results)
    yield from results
    # The cause is all that there is to say, so its own traceback is left out.
    raise dg.Failure(
        f"{cause} {fix}", {"cause": cause, "fix": fix}, allow_retries=passing
    ) from None


def _check_results(
    context: dg.AssetExecutionContext, chain: Chain, outcomes: dict[str, Outcome], reword: Reword
) -> Iterator[dg.AssetCheckResult]:
    for name in sorted(key.name for key in context.selected_asset_check_keys):
        verdict, findings = (
            verdict_of(name, chain.request, outcomes),
            findings_of_check(name, outcomes) or [],
        )
        # An engine that merely wasn't there is no cause for a warning, nor for a pass.
        if verdict in DESCRIPTIONS and (verdict != "unchecked" or findings):
            reworded = [
                replace(one, message=reword(one.message), fix=reword(one.fix)) for one in findings
            ]
            yield check_result(name, verdict, reworded)


def _services(context: dg.AssetExecutionContext) -> Services:
    given = context.resources
    return Services(given.store.open(), given.hub, given.gpu, given.engines.launchers())


def _record_ending(context: dg.AssetExecutionContext, last: Artifact, reword: Reword) -> None:
    """A stage stops at the first artifact that fails, so only its last can end the run."""
    if errors := [each for each in last.outcome.findings if each.severity == "error"]:
        # A failed rehearsal cost seconds, and judges the request rather than a checkpoint.
        status: Status = "refused" if last.stage == "rehearsal" else "failed"
        passing = all(error.rule == rules.RESOURCES.id for error in errors)
        record_outcome(context, None if passing else status, reword(errors[0].message))
    elif last.stage == "gates":
        is_trial = any(each.rule == rules.TRIAL.id for each in last.outcome.findings)
        record_outcome(context, TRIAL if is_trial else "published", "No check failed.")


def _cpu_seconds() -> float:
    """Of this process and all below it, such as ranks, which the fork server waits for."""
    seconds = sum(os.times()[:4])
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            seconds += sum(child.cpu_times()[:4])
    return seconds
