"""The gates that a checkpoint must pass to be released, in addition to its stages' checks."""

from collections.abc import Iterator, Sequence

from quant_pipeline.devices.gpus import lease_devices
from quant_pipeline.release.gate_command import Lease, run_command_gate
from quant_pipeline.schema import rules
from quant_pipeline.schema.facts import ReleaseFacts
from quant_pipeline.schema.findings import Finding, passed
from quant_pipeline.schema.request import Request
from quant_pipeline.store.artifacts import Artifact, Store
from quant_pipeline.store.releases import Release, history
from quant_pipeline.watch.entries import Entry, Rules


def undecided_limits(request: Request, findings: Sequence[Finding]) -> list[Finding]:
    """Return an error for each limit that had too few items to decide it, for any model."""
    override = "Or, in place of --trial, use" if request.trial else "Or use"
    return [
        rules.GATE_UNDECIDED.error(
            finding.subject,
            finding.message,
            f"{finding.fix} {override} --promote to publish it as it is.",
        )
        for finding in findings
        if finding.rule == rules.TOO_FEW_ITEMS.id and not request.promote
    ]


def check_gates(
    store: Store,
    request: Request,
    content: str,
    checkpoint: Artifact,
    facts: ReleaseFacts,
    entry: Entry | None,
    lease: Lease = lease_devices,
) -> list[Finding]:
    """Apply the gates of a watched model's entry. `content` is the digest of the source model."""
    releases = history(store, request.model, request.format) if entry else []
    if entry is None or (releases and releases[-1].key == checkpoint.key):
        return []
    findings = list(_engines_that_did_not_run(entry.rules, facts))
    # If a publisher reverts to a revision that we released before, it may return even if worse.
    is_reverted = content in {release.content for release in releases}
    if releases and (releases[-1].content == content or not is_reverted):
        findings += _regressions(entry.rules, request, facts, releases[-1])
    if entry.rules.command and passed(findings):
        layout = facts["layouts"][request.engine[0]]
        findings += run_command_gate(store, request, checkpoint, layout, entry, lease)
    return findings


def _engines_that_did_not_run(settings: Rules, facts: ReleaseFacts) -> Iterator[Finding]:
    for engine, verdict in facts["engines"].items():
        if verdict != "ran" and not settings.accept_contract:
            weaker = {"emulated": "was only emulated", "loaded": "only loaded them"}
            how = weaker.get(verdict, "didn't run them")
            yield rules.GATE_ENGINE_RAN.error(
                engine,
                f"The files meet {engine}'s contract, but it {how}.",
                "Configure the engine, or give the watch list's entry `accept_contract: true`.",
            )


def _regressions(
    settings: Rules, request: Request, facts: ReleaseFacts, published: Release
) -> Iterator[Finding]:
    limits = {"kl": settings.max_kl_increase, "perplexity": settings.max_perplexity_increase}
    # Compare the tokens' digests and not file names, or editing the file would bypass the gate.
    same_tokens = published.facts.get("scored_on") == facts["scored_on"]
    for measure, limit in limits.items():
        if limit is None:
            continue
        if not same_tokens:
            message = (
                f"Release {published.number} was scored on other tokens, so it can't be compared."
            )
            if request.promote:
                yield rules.GATE_REGRESSION.unchecked(measure, message)
            else:
                fix = "Restore the evaluation data, or review this release and use --promote."
                yield rules.GATE_REGRESSION.error(measure, message, fix)
            continue
        new, old = facts["quality"][measure], published.facts["quality"][measure]
        if not new <= old * (1 + limit):
            yield rules.GATE_REGRESSION.error(
                measure,
                f"Its {measure} is {new:.4g}, over {limit:.0%} above the published {old:.4g}.",
                f"Give it more bits, or raise max_{measure}_increase in the watch list.",
            )
