"""A chain's report and plots. They are stored too, so that a repeated run draws nothing."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from quant_pipeline.fs.digests import value_digest
from quant_pipeline.process import libraries
from quant_pipeline.release import report
from quant_pipeline.release.report.server import FILE as REPORT_FILE
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.schema.request import UNREAD
from quant_pipeline.store.artifacts import Artifact, Store
from quant_pipeline.store.chain import Chain

UNQUOTED = {"device", *UNREAD}


def report_of(store: Store, chain: Chain) -> Artifact:
    """The artifact that has the chain's report."""
    if chain.is_published(store):
        return store.open("release", chain.keys["release"])
    return build_report(store, chain)


def report_url(store: Store, chain: Chain) -> str:
    return f"{report_of(store, chain).url}/{REPORT_FILE}"


def build_report(store: Store, chain: Chain) -> Artifact:
    """The report of a chain that has no release. It stays in the store, and quotes everything."""

    def make(out: Path) -> Outcome:
        from quant_pipeline.release.report.page import write_report

        seconds = seconds_taken(store, chain)
        write_report(out / REPORT_FILE, chain.request, chain.outcomes(store), seconds)
        return Outcome()

    # A stage that failed is tried again under the same key, and may then fail in another way.
    outcomes = value_digest({stage: asdict(one) for stage, one in chain.outcomes(store).items()})
    identity = paperwork_identity(chain) | {"outcomes": outcomes}
    return store.build("report", identity, make, resume=False)


def seconds_taken(store: Store, chain: Chain) -> dict[str, float]:
    manifests = {stage: store.manifest(stage, key) for stage, key in chain.keys.items()}
    return {stage: one.seconds for stage, one in manifests.items() if one}


def build_plots(store: Store, chain: Chain) -> Artifact:
    """Its facts are pictures in Markdown, by name."""

    def make(out: Path) -> Outcome:
        from quant_pipeline.release.report.plots import plots_as_markdown

        facts = chain.facts(store)
        return Outcome(plots_as_markdown(facts))

    return store.build("plots", paperwork_identity(chain), make, resume=False)


def paperwork_identity(chain: Chain) -> dict[str, Any]:
    """Cards and reports quote the request and every measurement."""
    return {
        "version": report.VERSION,
        "request": chain.request.model_dump(exclude=UNQUOTED),
        "inputs": chain.keys,
        "libraries": libraries.versions(libraries.REPORTING),
    }
