"""The load test: open the export in the engines that will serve it, and measure what they say."""

from quant_pipeline.findings import Outcome, passed

VERSION = 1

CHECKS = {
    "loads_every_tensor": "Each engine consumes every tensor, with no warning of a fallback.",
    "generates_with_default_options": (
        "A fresh process loads the files with default options and generates. "
        "The dtypes that it can't run are named for the model card (auto-round#1657)."
    ),
    "agrees_with_reference": "Each engine computes what the plan computes, on the same tokens.",
    "within_quality_limit": (
        "KL on held-out text is within the limit, and within 1.2 times nearest rounding's."
    ),
    "serves_under_load": "Concurrent requests succeed, within any limits on latency and speed.",
    "required_engines_ran": "With require_ran, every engine really ran.",
}


def may_pass_again(outcome: Outcome) -> bool:
    """Whether the machine, or a server's environment, may have caused all of a test's failures."""
    passing = {"generates_with_default_options", "serves_under_load"}
    if any("load" in engine for engine in outcome.facts.get("engines", {}).values()):
        passing |= {"loads_every_tensor", "agrees_with_reference"}
    failed = {name for name, findings in outcome.checks.items() if not passed(findings)}
    return bool(failed) and failed <= passing
