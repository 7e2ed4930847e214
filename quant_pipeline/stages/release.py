"""Publishing: the proven files, their model card and report, and the pointer to them."""

from dataclasses import asdict
from pathlib import Path

from quant_pipeline import rules, steps
from quant_pipeline.errors import Refusal
from quant_pipeline.findings import Outcome, passed
from quant_pipeline.fs.digests import link_tree
from quant_pipeline.fs.files import list_files
from quant_pipeline.stages.chain import Chain
from quant_pipeline.stages.freeze import freeze_request
from quant_pipeline.stages.reports import build_plots, build_report, paperwork_identity
from quant_pipeline.stages.summary import findings_of, headline_facts
from quant_pipeline.store.artifacts import Artifact, Store
from quant_pipeline.store.releases import publish
from quant_pipeline.watch import gates
from quant_pipeline.watch.recipes import may_publish

TRIAL = (
    "The model is watched with other options or formats, so this checkpoint is a trial and the "
    "published pointer stays where it was."
)


def release_checkpoint(store: Store, chain: Chain) -> list[Artifact]:
    """The release, and the verdict of the gates between it and the pointer."""
    request, facts = chain.request, headline_facts(chain.facts(store))
    release = _assemble(store, chain)
    if moves := _moves_pointer(chain):
        findings = gates.check_gates(store, request, chain.content, release, facts)
    else:
        findings = [rules.TRIAL.info(request.model, TRIAL, "Add --promote to move it.")]

    # The gates compare with whatever is published now, so they are recorded but never reused.
    identity = {"release": release.key, "findings": [asdict(finding) for finding in findings]}
    verdict = Outcome({}, dict.fromkeys(steps.PUBLISHING.checks, findings))
    made = [release, store.build("gates", identity, lambda out: verdict)]
    if moves and passed(findings):
        # The pointer is the last thing written, so that a full disk can't fail a published run.
        build_plots(store, chain.extended(made))
        publish(store, request, chain.content, release, chain.keys, facts)
    return made


def _assemble(store: Store, chain: Chain) -> Artifact:
    def make(out: Path) -> Outcome:
        from quant_pipeline.report.card import write_card

        link_tree(chain.folder(store, "export"), out)
        facts = chain.facts(store)
        for layout in out.iterdir():
            write_card(layout, chain.request, facts, findings_of(chain.outcomes(store)))
        link_tree(build_report(store, chain).folder, out)
        # Releases share files through hard links, so a write to one would damage the others.
        for file in (out / name for name in list_files(out)):
            file.chmod(file.stat().st_mode & ~0o222)
        return Outcome()

    return store.build("release", paperwork_identity(chain), make, resume=False)


def _moves_pointer(chain: Chain) -> bool:
    try:
        watched = freeze_request(chain.model, chain.request.format, {})
    except Refusal:
        # The watched recipe can't make this format, so this run isn't following it.
        return chain.request.promote
    return may_publish(chain.request, watched)
