"""Filter a run's findings and facts down to what a release may make public.

A finding is free text, and may quote the user's data, a path or an engine's log. So a release
quotes only findings from the stages and rules listed here, which can't contain those, and replaces
any other with its rule's id and a fixed sentence. The terminal, Dagster and the report of a failed
run show every finding in full.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding, Outcome

# These stages see the model and token ids, but neither the user's files nor an engine's log.
QUOTED_STAGES = ("recipe", "calibration", "search", "export")
# In any stage, these rules' messages contain only measurements and entries of the engines' tables.
QUOTED_RULES = {
    rule.id
    for rule in (
        *(rules.QUALITY_LIMIT, rules.BEATS_NEAREST, rules.PLAN_CORRECTED, rules.LOAD_NOT_TESTED),
        *(rules.TASK_RECOVERY, rules.ANSWER_LENGTH, rules.TOO_FEW_ITEMS, rules.TASK_CONTEXT),
        *(rules.LONG_CONTEXT, rules.TOOL_CALLS, rules.MTP_LAYER),
    )
}
SUMMARIES = {
    rules.ENOUGH_TOKENS.id: "Some of the calibration data was left out, or fell short of the "
    "request.",
    rules.HELD_OUT_OVERLAP.id: "The held-out data may overlap the calibration data.",
    rules.SCALES_CONSUMED.id: "An engine may not use every scale or transform in these files.",
    rules.ENGINE_NOT_RUN.id: "An engine could not be run on these files.",
    rules.ENGINE_DEVIATES.id: "An engine's results differ from the reference on the original too.",
    rules.ENGINE_FORMAT.id: "An engine's support for this format is unconfirmed.",
    rules.ENGINE_ARCHITECTURE.id: "An engine's support for this architecture is unconfirmed.",
    rules.SHARD_GROUPS.id: "No engine ran at the requested tensor-parallel size.",
    rules.ADAPTER_WORKS.id: "An engine did not serve the adapters, so they were only simulated.",
    rules.LOAD_ERRORS.id: "Some requests of a load test failed.",
}
WITHHELD = "The details are in the output of the run that made this release."

# Some facts of the data set and of the engines hold free text. These are the ones that don't.
_DATASET_FACTS = ("sequences", "images", "prefix_tokens", "digest")
_ENGINE_FACTS = (
    *("verdict", "evidence", "version", "layout", "serve_command", "unverified", "activations"),
    *("quality", "dtype", "weight_only", "load", "original_load", "speed_up"),
    *("served_adapters", "tool_calls", "accepted_per_draft"),
    # The samples answer the load test's fixed prompts, so they contain none of the user's data.
    "samples",
)


def without_paths(arguments: str) -> str:
    """Replace the paths and URLs among a server's arguments with the word PATH."""
    hidden = re.sub(r"""(?<![^\s="':])(\w+:/|~|\.{0,2})/[^\s"',}]+""", "PATH", arguments)
    # An adapter that isn't released keeps its name private too. Its path may hold spaces.
    return re.sub(r"(?<!\S)(\w[\w.-]*=PATH|'\w[\w.-]*=PATH[^']*')", "NAME=PATH", hidden)


def public_outcomes(outcomes: Mapping[str, Outcome]) -> dict[str, Outcome]:
    """Return the outcomes without private text. Every check keeps its status."""
    return {
        stage: Outcome(
            _public_facts(stage, outcome.facts),
            {
                name: [*dict.fromkeys(_public_finding(stage, finding) for finding in findings)]
                for name, findings in outcome.checks.items()
            },
        )
        for stage, outcome in outcomes.items()
    }


def _public_finding(stage: str, finding: Finding) -> Finding:
    # A slash suggests a path, as in a quoted exception. Tensor names never contain one.
    has_path = "/" in f"{finding.subject}{finding.message}{finding.fix}"
    if (stage in QUOTED_STAGES or finding.rule in QUOTED_RULES) and not has_path:
        return finding
    message = f"{SUMMARIES.get(finding.rule, '')} {WITHHELD}".strip()
    return replace(finding, subject="", message=message, fix="")


def _public_facts(stage: str, facts: Mapping[str, Any]) -> Mapping[str, Any]:
    if stage == "dataset":
        return _only(facts, _DATASET_FACTS)
    if stage in ("load_test", "rehearsal") and "engines" in facts:
        engines = {name: _public_engine(engine) for name, engine in facts["engines"].items()}
        adapters = [
            adapter if adapter["converted"] else adapter | {"name": f"Adapter {number}"}
            for number, adapter in enumerate(facts.get("adapters", ()), 1)
        ]
        return {**facts, "engines": engines, "adapters": adapters}
    return facts


def _public_engine(facts: Mapping[str, Any]) -> dict[str, Any]:
    """Keep an engine's public facts. Failing dtypes are listed without their exceptions."""
    failing = dict.fromkeys(facts.get("failing_dtypes", ()), "")
    command = without_paths(facts.get("serve_command", ""))
    return _only(facts, _ENGINE_FACTS) | {"failing_dtypes": failing, "serve_command": command}


def _only(facts: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: facts[name] for name in names if name in facts}
