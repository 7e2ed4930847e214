"""Publishing: the proven files, their model card and report, and the pointer to them."""

from dataclasses import asdict
from pathlib import Path

from quant_pipeline.errors import Refusal
from quant_pipeline.fs.digests import link_files
from quant_pipeline.fs.files import list_files
from quant_pipeline.release import gates
from quant_pipeline.release.delivery.outputs import check_output, deliver
from quant_pipeline.release.public_request import public_request
from quant_pipeline.release.recipe_file import write_recipe
from quant_pipeline.release.report.public import public_outcomes
from quant_pipeline.release.stored_reports import (
    REPORT_FILE,
    build_plots,
    paperwork_identity,
    seconds_taken,
)
from quant_pipeline.release.summary import findings_of, headline_facts
from quant_pipeline.schema import rules, steps
from quant_pipeline.schema.facts import facts_of
from quant_pipeline.schema.findings import Outcome, passed
from quant_pipeline.schema.output_names import output_for
from quant_pipeline.schema.request import Request
from quant_pipeline.stages.freeze import freeze_request
from quant_pipeline.store.artifacts import Artifact, Store
from quant_pipeline.store.chain import Chain
from quant_pipeline.store.releases import history, last_delivered, publish, publishing
from quant_pipeline.watch.recipes import may_publish
from quant_pipeline.watch.watchlist import load_watchlist

TRIAL = (
    "The model is watched with other options or formats, so this checkpoint is a trial and the "
    "published pointer stays where it was."
)
NO_OUTPUT = "Published releases go there, so this trial did not."
ASKED_TRIAL = "This checkpoint is a trial, so the published pointer stays where it was."


def release_checkpoint(store: Store, chain: Chain) -> list[Artifact]:
    """The release, and the verdict of the gates between it and the pointer."""
    request, facts = chain.request, headline_facts(chain.facts(store))
    release = _assemble(store, chain)
    moves = _moves_pointer(chain)
    if undecided := gates.undecided_limits(request, findings_of(chain.outcomes(store))):
        findings = undecided
    elif moves:
        findings = gates.check_gates(store, request, chain.content, release, facts)
    elif request.trial:
        findings = [
            rules.TRIAL.info(request.model, ASKED_TRIAL, "Leave out --trial to publish it.")
        ]
    else:
        findings = [rules.TRIAL.info(request.model, TRIAL, "Add --promote to move it.")]

    delivers = _has_output(store, chain)
    if request.output and not delivers and not undecided:
        findings.append(rules.TRIAL.info(request.output, NO_OUTPUT, "Give another --output."))

    made = [release]
    with publishing(store, request.model, request.format):
        # Before the pointer, so that the nightly run takes up an upload that was cut short.
        if passed(findings) and delivers:
            where = deliver(store, request, release, facts["layouts"], is_trial=not moves)
            made.append(
                store.build("delivery", {"release": release.key, **where}, lambda _: Outcome(where))
            )

        # The gates compare with whatever is published now, so they are recorded but never reused.
        own = {"watched": moves and bool(load_watchlist().entries_for(request.model))}
        identity = {"release": release.key, "findings": [asdict(one) for one in findings], **own}
        verdict = Outcome(own, dict.fromkeys(steps.PUBLISHING.checks, findings))
        made.append(store.build("gates", identity, lambda out: verdict))
        if moves and passed(findings):
            # The pointer is written last, so that a full disk can't fail a published run.
            build_plots(store, chain.extended(made))
            publish(store, request, chain.content, release, chain.keys, facts)
    return made


def refuse_unusable_output(store: Store, chain: Chain) -> None:
    """Refuses before the work an output that could not take its result."""
    if _has_output(store, chain):
        check_output(store, chain.request, is_trial=not _moves_pointer(chain))


def _has_output(store: Store, chain: Chain) -> bool:
    """A trial never replaces what people may be serving."""
    request = chain.request
    if request.output is None:
        return False
    place = output_for(request.output, request.model, request.format)
    taken = _is_watched(request, place) or _holds_published(store, request, place)
    return not taken or _moves_pointer(chain)


def _is_watched(request: Request, place: str) -> bool:
    entry = load_watchlist().entry_for(request.model, request.format)
    if not (output := entry and entry.options.get("output")):
        return False
    return output_for(output, request.model, request.format).lower() == place.lower()


def _holds_published(store: Store, request: Request, place: str) -> bool:
    published = {one.key for one in history(store, request.model, request.format)}
    return last_delivered(store, place) in published


def _assemble(store: Store, chain: Chain) -> Artifact:
    def make(out: Path) -> Outcome:
        from quant_pipeline.release.report.card import write_card
        from quant_pipeline.release.report.page import write_report

        export = store.open("export", chain.keys["export"])
        link_files(export.folder, out, export.files)
        request, outcomes = public_request(store, chain), public_outcomes(chain.outcomes(store))
        for layout in out.iterdir():
            write_card(layout, request, facts_of(outcomes), findings_of(outcomes))
            write_recipe(layout, store, chain)
        write_report(out / REPORT_FILE, request, outcomes, seconds_taken(store, chain))
        # Releases share files through hard links, so a write to one would damage the others.
        for file in (out / name for name in list_files(out)):
            file.chmod(file.stat().st_mode & ~0o222)
        return Outcome()

    return store.build("release", paperwork_identity(chain), make, resume=False)


def _moves_pointer(chain: Chain) -> bool:
    if chain.request.trial:
        return False
    try:
        watched = freeze_request(chain.model, chain.request.format, {})
    except Refusal:
        # The watched recipe can't make this format, so this run isn't following it.
        return chain.request.promote
    return may_publish(chain.request, watched)
