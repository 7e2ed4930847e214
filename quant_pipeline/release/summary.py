"""Summarize a chain's artifacts as headline figures and as a run's `Result`."""

from collections.abc import Mapping
from typing import Any

from quant_pipeline.release.report.figures import engines_of
from quant_pipeline.release.stored_reports import REPORT_FILE, report_url
from quant_pipeline.schema import rules
from quant_pipeline.schema.facts import EngineFacts, Facts, ReleaseFacts, facts_of
from quant_pipeline.schema.findings import Finding, Outcome
from quant_pipeline.schema.output_names import HUB
from quant_pipeline.schema.result import Result
from quant_pipeline.serving.selection import with_checkpoint
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.chain import Chain


def headline_facts(facts: Facts) -> ReleaseFacts:
    """Return the figures that a pointer keeps. One that the run never measured is None."""
    export, test = facts.get("export", {}), facts.get("load_test", {})
    return {
        "bits": export.get("bits"),
        "bytes": export.get("bytes"),
        "source_bytes": export.get("source_bytes"),
        "kl": test.get("quality", {}).get("kl"),
        "quality": test.get("quality", {}),
        "scored_on": facts.get("dataset", {}).get("held_out_digest"),
        "engines": {name: engine["verdict"] for name, engine in test.get("engines", {}).items()},
        "evidence": _by_engine(engines_of(facts), "evidence"),
        "layouts": export.get("layouts", {}),
        "tasks": facts.get("tasks", {}).get("tasks", {}),
        "answers": facts.get("tasks", {}).get("answers"),
    }


def findings_of(outcomes: Mapping[str, Outcome]) -> list[Finding]:
    """Collect the stages' findings, except a passed rehearsal's, which concern only the twin."""
    return [
        finding
        for stage, outcome in outcomes.items()
        if stage != "rehearsal" or not outcome.passed
        for finding in outcome.findings
    ]


def summarize(store: Store, chain: Chain) -> Result:
    """Build a chain's result from the store. If it was delivered, its paths are the output's."""
    request, outcomes = chain.request, chain.outcomes(store)
    by_stage = facts_of(outcomes)
    facts, engines = headline_facts(by_stage), engines_of(by_stage)
    checkpoints, serve, delivered = {}, {}, by_stage.get("delivery", {})
    if chain.is_published(store):
        place = store.open("release", chain.keys["release"]).url
        checkpoints = {layout: f"{place}/{layout}" for layout in facts["layouts"].values()}
        checkpoints |= delivered.get("checkpoints", {})
        serve = serve_commands(engines, facts["layouts"], checkpoints)
    report = report_url(store, chain) if "calibration" in chain.keys else None
    output, replaced = delivered.get("url"), by_stage.get("gates", {}).get("replaces")
    findings = list(dict.fromkeys(findings_of(outcomes) + _how_to_run(engines)))
    tested = by_stage.get("load_test", {})
    return Result(
        report=f"{output}/{REPORT_FILE}" if output and not output.startswith(HUB) else report,
        output=output,
        replaces=dict(replaced) if replaced else None,
        tasks={name: dict(score) for name, score in facts["tasks"].items()},
        answers=dict(facts["answers"]) if facts["answers"] else None,
        kl_by_position=[*map(dict, by_stage.get("load_test", {}).get("kl_by_position", []))],
        tool_calls=_by_engine(engines, "tool_calls"),
        routing_changed=tested.get("routing_changed"),
        draft_agreement=tested.get("draft_agreement"),
        original_draft_agreement=tested.get("original_draft_agreement"),
        trial=any(finding.rule == rules.TRIAL.id for finding in findings),
        model=request.model,
        format=request.format,
        status="published" if checkpoints else "failed",
        revision=request.revision,
        checkpoints=checkpoints,
        load=_by_engine(engines, "load"),
        original_load=_by_engine(engines, "original_load"),
        speed_up=_by_engine(engines, "speed_up"),
        logs=store.url_of("load_test", chain.keys["load_test"]) if engines else None,
        serve=serve,
        findings=findings,
        bits=facts["bits"],
        kl=facts["kl"],
        engines=facts["engines"],
        evidence=_by_engine(engines, "evidence"),
        bytes=facts["bytes"],
        source_bytes=facts["source_bytes"],
    )


def serve_commands(
    engines: Mapping[str, EngineFacts], layouts: Mapping[str, str], checkpoints: Mapping[str, str]
) -> dict[str, str]:
    """Return the command that serves its layout's checkpoint, for each engine that has one."""
    return {
        engine: with_checkpoint(command, checkpoints[layout])
        for engine, layout in layouts.items()
        if (tested := engines.get(engine.partition("@")[0]))
        and (command := tested.get("serve_command"))
    }


def _by_engine(engines: Mapping[str, Any], fact: str) -> dict[str, Any]:
    return {engine: facts[fact] for engine, facts in engines.items() if facts.get(fact)}


def _how_to_run(engines: Mapping[str, EngineFacts]) -> list[Finding]:
    """Explain, for each engine that generated no text, how to have it really run."""
    messages = {
        "contract": "The files meet its known rules, but the engine itself did not run.",
        "loaded": "Its own loader read the files, but it generated no text.",
    }
    return [
        rules.ENGINE_NOT_RUN.info(name, messages[facts["verdict"]], facts.get("how_to_run", ""))
        for name, facts in engines.items()
        if facts["verdict"] in messages
    ]
