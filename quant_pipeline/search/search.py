"""The search stage, which chooses a format for each group and saves the final codes."""

import shutil
from collections import Counter
from math import inf
from pathlib import Path

from quant_pipeline.calibration.codes import Codes
from quant_pipeline.calibration.methods import METHODS
from quant_pipeline.data.dataset import load_tokens
from quant_pipeline.models.inventory import take_inventory
from quant_pipeline.runtime.images import load_images
from quant_pipeline.runtime.ranks import ranks
from quant_pipeline.runtime.reference import Reference
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.runtime.unscored import load_unscored
from quant_pipeline.schema.facts import GroupFacts, Record, SearchFacts
from quant_pipeline.schema.findings import Finding, Outcome
from quant_pipeline.schema.request import Request
from quant_pipeline.search import max_kl
from quant_pipeline.search.checks import (
    check_bits,
    check_groups,
    check_kl,
    check_loss,
    search_checks,
)
from quant_pipeline.search.curve import Curve
from quant_pipeline.search.measurements import Measurement, measure, measure_refit
from quant_pipeline.search.scores import load_reference, load_scores
from quant_pipeline.search.space import Plan, Space


def search(
    request: Request,
    source: Path,
    dataset: Path,
    codes: Path,
    scores: Path | None,
    out: Path,
    device: str,
    aim: float | None = None,
) -> Outcome:
    """Choose a plan that meets the request's budget, and save its codes to `out`.

    `aim` is a KL target below `max_kl`, for when an engine measured an earlier plan over the limit.
    """
    calibrated = Codes(codes, device=device)
    if scores is not None and request.has_budget:
        model = StreamedModel(
            source, device, images=load_images(source, dataset), unscored=load_unscored(dataset)
        )
        return _search_mixed(request, model, dataset, calibrated, scores, out, aim)
    space = Space(take_inventory(source), calibrated.spec)
    calibrated.with_plan(space.uniform).save(out)
    checks = search_checks(
        budget_holds=_check_sizes(request, space, space.uniform),
        fused_members_agree=check_groups(space.inventory, space.uniform),
    )
    return Outcome(_describe(space, space.uniform), checks)


def _search_mixed(
    request: Request,
    model: StreamedModel,
    dataset: Path,
    codes: Codes,
    scores: Path,
    out: Path,
    aim: float | None,
) -> Outcome:
    scored = load_scores(scores)
    if findings := check_loss(scored.loss, scored.gains):
        return Outcome({"scorer": request.scorer}, search_checks(loss_is_finite=findings))
    space = Space(model.inventory, codes.spec)
    ends = [codes.with_plan(plan) for plan in (space.uniform, space.best_within(inf, scored.gains))]
    if request.max_kl is None:
        reference = load_reference(model, load_tokens(dataset, "search"), scores)
        uniform, widest = map(Measurement, ends, (scored.uniform_kls, scored.widest_kls))
    else:
        # KL differs between data sets by more than any useful margin, so size the plan on the
        # held-out data that it will be judged on.
        reference = Reference.run(model, load_tokens(dataset, "held_out"))
        uniform, widest = (measure(reference, end) for end in ends)
    curve = Curve(space, scored.gains, uniform.kl, widest.kl)
    scratch, measurements = out / "refits", [uniform, widest]

    def attempt(plan: Plan) -> Measurement:
        """Measure the plan, with the calibrated codes or with refitted ones if those are better."""
        versions = [
            measured_plan for measured_plan in measurements if measured_plan.codes.plan == plan
        ]
        versions = versions or [measure(reference, codes.with_plan(plan))]
        # A sequential method fits each layer to compensate for the errors of earlier layers, which
        # depend on the plan.
        if METHODS[codes.spec.method].sequential:
            calibration = load_tokens(dataset, "calibration")
            versions += filter(None, [measure_refit(reference, codes, plan, calibration, scratch)])
        best = min(versions, key=lambda measured_plan: measured_plan.kl)
        if best not in measurements:
            measurements.append(best)
        return best

    facts: SearchFacts = {"scorer": request.scorer}
    if request.max_kl is None:
        chosen = attempt(space.best_within(request.bits or inf, scored.gains, request.active_bits))
    else:
        facts["margin"] = max_kl.MARGIN
        target = (aim or request.max_kl) * (1 - max_kl.MARGIN)
        chosen = max_kl.smallest_within(target, curve, uniform, widest, attempt)
    ranks().wait()
    if ranks().is_first:
        chosen.codes.save(out)
        shutil.rmtree(scratch, ignore_errors=True)

    labels = {id(uniform): "uniform", id(widest): "widest", id(chosen): "chosen"}
    measured: list[Record] = [
        {"bits": space.bits(t.codes.plan), "kl": t.kl, "label": labels.get(id(t), "trial")}
        for t in measurements
    ]
    facts |= _describe(space, chosen.codes.plan) | {"kl": chosen.kl, "refitted": chosen.refitted}
    facts["curve"] = {"predicted": curve.points(), "measured": measured}
    for group in facts["groups"]:
        if group["name"] in curve.shares:
            group["gain"] = curve.shares[group["name"]] * curve.drop
    checks = search_checks(
        loss_is_finite=check_loss(chosen.kl, {}),
        budget_holds=_check_sizes(request, space, chosen.codes.plan)
        + check_kl(chosen.kl, facts["bits"], request.max_kl),
        fused_members_agree=check_groups(space.inventory, chosen.codes.plan),
    )
    return Outcome(facts, checks)


def _check_sizes(request: Request, space: Space, plan: Plan) -> list[Finding]:
    findings = check_bits(space.charged_bits(plan), request.bits)
    if budget := request.active_bits:
        findings += check_bits(space.charged_bits(plan, active=True), budget, "--active-bits")
    return findings


def _describe(space: Space, plan: Plan) -> SearchFacts:
    groups: list[GroupFacts] = [
        {
            "name": group.name,
            "layer": group.members[0].layer,
            "format": plan[group.members[0].name],
            "weights": group.weights,
        }
        for group in space.groups + space.pinned
    ]
    weights: Counter[str] = Counter()
    for group in groups:
        weights[group["format"]] += group["weights"]
    shares = {format: count / weights.total() for format, count in weights.items()}
    return {"bits": space.bits(plan), "formats": shares, "groups": groups}
