"""Assemble a release from the tested files, apply its gates, and publish it."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from quant_pipeline.checkpoint.adapter import RELEASED
from quant_pipeline.fs.digests import keeping_digest, link_files
from quant_pipeline.fs.files import list_files
from quant_pipeline.release import gates
from quant_pipeline.release.delivery.outputs import check_output, deliver
from quant_pipeline.release.gate_command import Lease
from quant_pipeline.release.public_request import public_request
from quant_pipeline.release.recipe_file import write_recipe
from quant_pipeline.release.recipe_text import replaced_by
from quant_pipeline.release.report.public import public_outcomes
from quant_pipeline.release.stored_reports import (
    REPORT_FILE,
    build_plots,
    report_identity,
    seconds_taken,
)
from quant_pipeline.release.summary import findings_of, headline_facts
from quant_pipeline.schema import rules, steps
from quant_pipeline.schema.facts import facts_of
from quant_pipeline.schema.findings import Outcome, passed
from quant_pipeline.schema.output_names import output_for
from quant_pipeline.schema.request import Request
from quant_pipeline.store.artifacts import Artifact, Store
from quant_pipeline.store.chain import Chain
from quant_pipeline.store.releases import current, history, last_delivered, publish, publishing
from quant_pipeline.watch.entries import Entry
from quant_pipeline.watch.recipes import moves_pointer
from quant_pipeline.watch.watchlist import load_watchlist

OTHER_RECIPE = (
    "The model is watched with other options or formats, so this checkpoint is a trial and the "
    "published pointer stays where it was."
)
NO_OUTPUT = "Published releases go there, so this trial was not delivered."
ASKED_TRIAL = "This checkpoint is a trial, so the published pointer stays where it was."


def release_checkpoint(store: Store, chain: Chain, lease: Lease) -> list[Artifact]:
    """Assemble the release and record the gates' decision. If they pass, deliver and publish it."""
    request, facts = chain.request, headline_facts(chain.facts(store))
    release = _assemble(store, chain)
    # The watch list is read again, because it may have been edited during a run of many hours.
    entry = load_watchlist().entry_for(request.model, request.format)
    moves = moves_pointer(request, entry)
    if undecided := gates.undecided_limits(request, findings_of(chain.outcomes(store))):
        findings = undecided
    elif moves:
        findings = gates.check_gates(store, request, chain.content, release, facts, entry, lease)
    elif request.trial:
        findings = [
            rules.TRIAL.info(request.model, ASKED_TRIAL, "Leave out --trial to publish it.")
        ]
    else:
        findings = [rules.TRIAL.info(request.model, OTHER_RECIPE, "Add --promote to move it.")]

    delivers = _should_deliver(store, request, entry)
    if request.output and not delivers and not undecided:
        findings.append(rules.TRIAL.info(request.output, NO_OUTPUT, "Give another --output."))

    artifacts = [release]
    with publishing(store, request.model, request.format):
        # Deliver before moving the pointer, so that an interrupted upload publishes nothing.
        if passed(findings) and delivers:
            where = deliver(store, request, release, facts["layouts"], is_trial=not moves)
            artifacts.append(
                store.build("delivery", {"release": release.key, **where}, lambda _: Outcome(where))
            )

        # The gates compare with whatever is published now, so they are recorded but never reused.
        gate_facts: dict[str, Any] = {"watched": moves and entry is not None}
        before = current(store, request.model, request.format)
        if moves and passed(findings) and before and before.key != release.key:
            gate_facts["replaces"] = replaced_by(request, before)
        identity = {"release": release.key, "findings": [*map(asdict, findings)], **gate_facts}
        decision = Outcome(gate_facts, dict.fromkeys(steps.PUBLISHING.checks, findings))
        artifacts.append(store.build("gates", identity, lambda out: decision))
        if moves and passed(findings):
            # The pointer is written last, so that a full disk can't fail a published run.
            build_plots(store, chain.extended(artifacts))
            publish(store, request, chain.content, release, chain.keys, facts)
    return artifacts


def refuse_unusable_output(store: Store, request: Request, entry: Entry | None) -> None:
    """Refuse, before any work, an output that could not take the run's release."""
    if _should_deliver(store, request, entry):
        check_output(store, request, is_trial=not moves_pointer(request, entry))


def _should_deliver(store: Store, request: Request, entry: Entry | None) -> bool:
    """Return whether the release goes to `--output`. A trial never replaces a published one."""
    if request.output is None:
        return False
    place = output_for(request.output, request.model, request.format)
    is_taken = _is_watched_output(request, entry, place) or _holds_published(store, request, place)
    return not is_taken or moves_pointer(request, entry)


def _is_watched_output(request: Request, entry: Entry | None, place: str) -> bool:
    if not (output := entry and entry.options.get("output")):
        return False
    return output_for(output, request.model, request.format).lower() == place.lower()


def _holds_published(store: Store, request: Request, place: str) -> bool:
    published = {release.key for release in history(store, request.model, request.format)}
    return last_delivered(store, place) in published


def _assemble(store: Store, chain: Chain) -> Artifact:
    """Build the release: the exported files with their model card, recipe.yaml and report."""

    def make(out: Path) -> Outcome:
        from quant_pipeline.release.report.card import write_card
        from quant_pipeline.release.report.page import write_report

        export = store.open("export", chain.keys["export"])
        link_files(export.folder, out, export.files)
        request, outcomes = public_request(store, chain), public_outcomes(chain.outcomes(store))
        for layout in out.iterdir():
            if request.fold and chain.request.adapter:
                tested = store.open("load_test", chain.keys["load_test"])
                converted = (name for name in tested.files if name.startswith(f"{RELEASED}/"))
                link_files(tested.folder, layout, converted)
            write_card(layout, request, facts_of(outcomes), findings_of(outcomes))
            write_recipe(layout, store, chain)
        write_report(out / REPORT_FILE, request, outcomes, seconds_taken(store, chain))
        # Releases share files through hard links, so a write to one would damage the others.
        for file in (out / name for name in list_files(out)):
            with keeping_digest(file):
                file.chmod(file.stat().st_mode & ~0o222)
        return Outcome()

    return store.build("release", report_identity(chain), make, resume=False)
