"""Decide whether a stored load test failed for a transient reason, and should be run again."""

from quant_pipeline.schema.findings import Outcome, passed


def may_pass_again(outcome: Outcome) -> bool:
    """Return whether the machine or a server's environment may have caused every failure."""
    transient = {"generates_with_default_options", "serves_under_load"}
    if any("server_agreement" in engine for engine in outcome.facts.get("engines", {}).values()):
        transient |= {"loads_every_tensor", "agrees_with_reference"}
    failed = {name for name, findings in outcome.checks.items() if not passed(findings)}
    return failed <= transient if failed else server_crashed(outcome)


def server_crashed(outcome: Outcome) -> bool:
    """Return whether a server crashed even on the unquantized model, which fails no check."""
    return any(engine.get("crashed") for engine in outcome.facts.get("engines", {}).values())
