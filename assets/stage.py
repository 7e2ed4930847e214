"""Declares an asset for a stage, runs the stage, and reports its result to Dagster."""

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

from quant_pipeline.assets.jobs import GROUP, run_config_hint
from quant_pipeline.assets.metadata import DESCRIPTIONS, check_result, plots, provenance
from quant_pipeline.assets.outcomes import TRIAL, TYPED_TAG, forget_copied_outcome, record_outcome
from quant_pipeline.assets.partitions import partitions
from quant_pipeline.assets.progress_log import logging_progress
from quant_pipeline.assets.release_events import stage_event
from quant_pipeline.assets.result_metadata import describe_result
from quant_pipeline.assets.stage_metadata import ARTIFACTS, chain_up_to, describe_stage
from quant_pipeline.assets.upstream import chain_so_far, latest_chain
from quant_pipeline.devices.faults import explain_machine_faults
from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.hub.fetch import left_behind
from quant_pipeline.process.progress import announce
from quant_pipeline.release.recipe_text import changes_from
from quant_pipeline.release.report.check_status import findings_of_check, status_of
from quant_pipeline.resources.dagster_private import allow_unreported_checks, give_back_slot
from quant_pipeline.resources.gpu import POOL, PooledGpus
from quant_pipeline.schema import rules, steps
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.schema.result import Status
from quant_pipeline.schema.steps import FEASIBLE
from quant_pipeline.stages.pipeline import run_asset
from quant_pipeline.stages.services import Services
from quant_pipeline.store.artifacts import Artifact, Store
from quant_pipeline.store.chain import Chain
from quant_pipeline.store.releases import current
from quant_pipeline.watch.recipes import moves_pointer

Events = Iterator[dg.MaterializeResult | dg.AssetCheckResult]
# A training run's folder may hold thousands of files.
MAX_FILES_LISTED = 200


def stage_asset(body: Callable[..., Events]) -> dg.AssetsDefinition:
    """Declare a partitioned asset, with the dependency and blocking checks that `STEPS` gives."""
    name, upstream = body.__name__, steps.asset_before(body.__name__)
    with warnings.catch_warnings(action="ignore", category=dg.PreviewWarning):
        # Checks are partitioned too, or one format's pass would hide another's failure.
        specs = [
            dg.AssetCheckSpec(
                check, asset=name, description=description, blocking=True, partitions_def=partitions
            )
            for step in steps.of_asset(name)
            for check, description in step.checks.items()
        ]
        asset = dg.AssetSpec(
            name,
            deps=[upstream] if upstream else None,
            description=inspect.getdoc(body),
            group_name=GROUP,
            partitions_def=partitions,
        )
        return dg.multi_asset(
            specs=[asset],
            check_specs=specs,
            # Dagster lets a run skip a check only if the asset can be subset.
            can_subset=True,
            pool=POOL,
            required_resource_keys={"options", "store", "hub", "gpu", "engines"},
        )(body)


def run_stage(context: dg.AssetExecutionContext) -> Events:
    """Run the asset's steps for this partition, and report their findings as check results."""
    forget_copied_outcome(context)
    allow_unreported_checks(context)
    # The pool decides when a step starts. From then on, only work on a device holds a slot.
    give_back_slot(context)
    if not context.selected_asset_keys:
        yield from _report_stored_checks(context)
        return
    asset = context.asset_key.to_user_string()
    started, cpu_started = time.monotonic(), _cpu_seconds()
    try:
        with explain_machine_faults(), logging_progress(context.log.info):
            services = _services(context)
            upstream = chain_so_far(context, services)
            if asset == steps.ASSETS[0]:
                _log_omitted_files(context, upstream)
                _log_replacement(context, services, upstream)
            artifacts = run_asset(services, upstream, asset)
            seconds, cpu_seconds = time.monotonic() - started, _cpu_seconds() - cpu_started
            chain = upstream.extended(artifacts)
            _report_corrections(context, services.store, upstream, chain)
            metadata = _describe(services.store, chain, asset)
            outcomes = chain.outcomes(services.store)
    except Refusal as refusal:
        yield from _refuse(context, refusal)

    last = artifacts[-1]
    _record_ending(context, last)
    # The gates and the delivery only record what happened, so they don't count towards reuse.
    built = [artifact for artifact in artifacts if artifact.stage not in ("gates", "delivery")]
    reused = all(artifact.reused for artifact in built)
    ending = "failed" if not last.outcome.passed else "reused" if reused else f"{seconds:.0f} s"
    announce(chain.request.format, asset, ending)
    results = [*_check_results(context, chain, outcomes)]
    yield dg.MaterializeResult(
        metadata=metadata | provenance(chain, built[-1], reused, seconds, cpu_seconds),
        data_version=dg.DataVersion(built[-1].key),
        check_results=results,
    )
    if not last.outcome.passed and not any(map(_blocks, results)):
        raise dg.Failure("A check that this run didn't select has failed.", allow_retries=False)


def _describe(store: Store, chain: Chain, asset: str) -> dict[str, Any]:
    if asset not in ARTIFACTS:
        return describe_result(store, chain)
    return describe_stage(asset, chain.request, chain.facts(store)) | _plots(store, chain, asset)


def _plots(store: Store, chain: Chain, asset: str) -> dict[str, Any]:
    # Only a search has anything to plot, and a uniform plan has no curve.
    has_curve = "search" in ARTIFACTS[asset] and "curve" in chain.facts(store).get("search", {})
    return plots(store, chain) if has_curve else {}


def _report_corrections(
    context: dg.AssetExecutionContext, store: Store, before: Chain, after: Chain
) -> None:
    """Report each earlier asset whose result this step has made again, as `max_kl` may."""
    for asset, (*_, stage) in ARTIFACTS.items():
        if stage in before.keys and before.keys[stage] != after.keys[stage]:
            place = {
                "artifact": dg.MetadataValue.path(store.url_of(stage, after.keys[stage]) or "")
            }
            more = place | _plots(store, chain_up_to(asset, after), asset)
            why = "The plan was corrected after the load test."
            context.log_event(stage_event(store, after, asset, why, more))


def _log_replacement(context: dg.AssetExecutionContext, services: Services, chain: Chain) -> None:
    """Say which release the run would replace, while there is still time to stop it."""
    request = chain.request
    release = current(services.store, request.model, request.format)
    if not (release and (changes := changes_from(release, request))):
        return
    if moves_pointer(request, services.watchlist.entry_for(request.model, request.format)):
        announce(request.format, f"will replace release {release.number}", ", ".join(changes))
        context.log.info(f"This will replace release {release.number}, with {', '.join(changes)}.")


def _log_omitted_files(context: dg.AssetExecutionContext, chain: Chain) -> None:
    """Log the source files that the release omits.

    They are in no stage's cache key, so a stored finding about them could go out of date.
    """
    if names := left_behind(chain.model):
        more = (
            f", and {len(names) - MAX_FILES_LISTED} more" if len(names) > MAX_FILES_LISTED else ""
        )
        listed = f"{', '.join(names[:MAX_FILES_LISTED])}{more}"
        announce(chain.request.format, "left out of the release", listed)
        context.log.info(f"No loader reads these files, so the release leaves them out: {listed}")


def _blocks(result: dg.AssetCheckResult) -> bool:
    return not result.passed and result.severity == dg.AssetCheckSeverity.ERROR


def _report_stored_checks(context: dg.AssetExecutionContext) -> Events:
    """Report the stored statuses of checks that were launched without their asset."""
    asset = next(iter(context.selected_asset_check_keys)).asset_key
    try:
        chain = latest_chain(context, asset)
        outcomes = chain.remaining_outcomes(context.resources.store.open())
    except Refusal as refusal:
        raise dg.Failure(str(refusal), allow_retries=False) from None
    yield from _check_results(context, chain, outcomes)


def _refuse(context: dg.AssetExecutionContext, refusal: Refusal) -> Events:
    """Fail the step with a refusal's message. Only a transient error may be retried."""
    is_transient = isinstance(refusal, Unavailable)
    cause, fix = refusal.cause, refusal.fix + _hint(context, str(refusal))
    record_outcome(context, None if is_transient else "refused", f"{cause} {fix}")
    if not is_transient and FEASIBLE in {key.name for key in context.selected_asset_check_keys}:
        finding = rules.REQUEST.error(context.partition_key, cause, fix)
        yield check_result(FEASIBLE, "failed", [finding])
    # The message explains the refusal fully, so its traceback is left out.
    raise dg.Failure(
        f"{cause} {fix}", {"cause": cause, "fix": fix}, allow_retries=is_transient
    ) from None


def _check_results(
    context: dg.AssetExecutionContext, chain: Chain, outcomes: dict[str, Outcome]
) -> Iterator[dg.AssetCheckResult]:
    for name in sorted(key.name for key in context.selected_asset_check_keys):
        status = status_of(name, chain.request, outcomes)
        findings = [
            replace(finding, fix=finding.fix + _hint(context, f"{finding.message} {finding.fix}"))
            for finding in findings_of_check(name, outcomes) or []
        ]
        # A check that only lacked its engine neither warns nor passes, so it shows as skipped.
        has_doubts = any(finding.severity == "unchecked" for finding in findings)
        if status in DESCRIPTIONS and (status != "unchecked" or has_doubts):
            yield check_result(name, status, findings)


def _hint(context: dg.AssetExecutionContext, message: str) -> str:
    """Return the text to append to a message that names flags, if Dagster launched this run."""
    hint = "" if TYPED_TAG in context.run.tags else run_config_hint(message)
    return f" {hint}" if hint else ""


def _services(context: dg.AssetExecutionContext) -> Services:
    resources = context.resources
    launchers = resources.engines.launchers()
    return Services(resources.store.open(), resources.hub, PooledGpus(context), launchers)


def _record_ending(context: dg.AssetExecutionContext, last: Artifact) -> None:
    """Tag the run with its outcome, if this stage ends the run.

    A stage stops at the first artifact that fails, so only its last artifact matters.
    """
    if errors := [finding for finding in last.outcome.findings if finding.severity == "error"]:
        # A failed rehearsal is a refusal, because it rejects the request before any real work.
        status: Status = "refused" if last.stage == "rehearsal" else "failed"
        is_transient = all(error.rule == rules.RESOURCES.id for error in errors)
        message = errors[0].message + _hint(context, errors[0].message)
        record_outcome(context, None if is_transient else status, message)
    elif last.stage == "gates":
        is_trial = any(finding.rule == rules.TRIAL.id for finding in last.outcome.findings)
        record_outcome(context, TRIAL if is_trial else "published", "No check failed.")


def _cpu_seconds() -> float:
    """Return the CPU time of this process and its descendants, such as the fork server's ranks."""
    seconds = sum(os.times()[:4])
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            seconds += sum(child.cpu_times()[:4])
    return seconds
