"""The load test: open the export in the engines that will serve it, and measure what they say."""

from quant_pipeline.schema.findings import Outcome, passed


def may_pass_again(outcome: Outcome) -> bool:
    """Whether the machine, or a server's environment, may have caused all of a test's failures."""
    passing = {"generates_with_default_options", "serves_under_load"}
    if any("server_agreement" in engine for engine in outcome.facts.get("engines", {}).values()):
        passing |= {"loads_every_tensor", "agrees_with_reference"}
    failed = {name for name, findings in outcome.checks.items() if not passed(findings)}
    return failed <= passing if failed else server_crashed(outcome)


def server_crashed(outcome: Outcome) -> bool:
    """Even on the unquantized model, which leaves `contract` and fails no check."""
    return any(engine.get("crashed") for engine in outcome.facts.get("engines", {}).values())
