"""The few figures that say what a chain produced."""

from collections.abc import Mapping
from typing import Any

from quant_pipeline.release.report.figures import engines_of
from quant_pipeline.release.stored_reports import REPORT_FILE, report_url
from quant_pipeline.schema import rules
from quant_pipeline.schema.facts import EngineFacts, Facts, ReleaseFacts, facts_of
from quant_pipeline.schema.findings import Finding, Outcome
from quant_pipeline.schema.output_names import HUB
from quant_pipeline.schema.result import Result
from quant_pipeline.serving.launch import serve_command
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.chain import Chain


def headline_facts(facts: Facts) -> ReleaseFacts:
    """What the chain didn't get far enough to measure is None."""
    export, test = facts.get("export", {}), facts.get("load_test", {})
    return {
        "bits": export.get("bits"),
        "bytes": export.get("bytes"),
        "source_bytes": export.get("source_bytes"),
        "kl": test.get("quality", {}).get("kl"),
        "quality": test.get("quality", {}),
        "scored_on": facts.get("dataset", {}).get("held_out_digest"),
        "engines": {name: own["verdict"] for name, own in test.get("engines", {}).items()},
        "evidence": _of_each(engines_of(facts), "evidence"),
        "layouts": export.get("layouts", {}),
        "tasks": facts.get("tasks", {}).get("tasks", {}),
        "answers": facts.get("tasks", {}).get("answers"),
    }


def findings_of(outcomes: Mapping[str, Outcome]) -> list[Finding]:
    """A rehearsal that passed is left out, as it has only findings about the twin."""
    return [
        finding
        for stage, outcome in outcomes.items()
        if stage != "rehearsal" or not outcome.passed
        for finding in outcome.findings
    ]


def summarize(store: Store, chain: Chain) -> Result:
    """What the store says of a chain. With an output, its paths point there."""
    request, outcomes = chain.request, chain.outcomes(store)
    by_stage = facts_of(outcomes)
    facts, trials = headline_facts(by_stage), engines_of(by_stage)
    checkpoints, serve, delivered = {}, {}, by_stage.get("delivery", {})
    if chain.is_published(store):
        place = store.open("release", chain.keys["release"]).url
        checkpoints = {layout: f"{place}/{layout}" for layout in facts["layouts"].values()}
        checkpoints |= delivered.get("checkpoints", {})
        serve = {
            engine: serve_command(engine.partition("@")[0], checkpoints[layout], request)
            for engine, layout in facts["layouts"].items()
        }
    report = report_url(store, chain) if "calibration" in chain.keys else None
    output = delivered.get("url")
    findings = list(dict.fromkeys(findings_of(outcomes) + _how_to_run(trials)))
    return Result(
        report=f"{output}/{REPORT_FILE}" if output and not output.startswith(HUB) else report,
        output=output,
        tasks={name: dict(one) for name, one in facts["tasks"].items()},
        answers=dict(facts["answers"]) if facts["answers"] else None,
        routing_changed=by_stage.get("load_test", {}).get("routing_changed"),
        trial=any(finding.rule == rules.TRIAL.id for finding in findings),
        model=request.model,
        format=request.format,
        status="published" if checkpoints else "failed",
        revision=request.revision,
        checkpoints=checkpoints,
        load=_of_each(trials, "load"),
        original_load=_of_each(trials, "original_load"),
        speed_up=_of_each(trials, "speed_up"),
        logs=store.url_of("load_test", chain.keys["load_test"]) if trials else None,
        serve={engine: command for engine, command in serve.items() if command},
        findings=findings,
        bits=facts["bits"],
        kl=facts["kl"],
        engines=facts["engines"],
        evidence=_of_each(trials, "evidence"),
        bytes=facts["bytes"],
        source_bytes=facts["source_bytes"],
    )


def _of_each(trials: Mapping[str, Any], fact: str) -> dict[str, Any]:
    return {engine: facts[fact] for engine, facts in trials.items() if facts.get(fact)}


def _how_to_run(trials: Mapping[str, EngineFacts]) -> list[Finding]:
    message = "The files meet its known rules, but the engine itself did not run."
    return [
        rules.ENGINE_NOT_RUN.info(name, message, facts.get("how_to_run", ""))
        for name, facts in trials.items()
        if facts["verdict"] == "contract"
    ]
