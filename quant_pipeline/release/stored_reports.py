"""Build a chain's report and plots as cached artifacts, so that a repeated run draws nothing."""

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

# Options that no model card or report quotes.
UNQUOTED = {"device", *UNREAD}


def report_of(store: Store, chain: Chain) -> Artifact:
    """Return the artifact that holds the chain's report, which is its release if it has one."""
    if chain.is_published(store):
        return store.open("release", chain.keys["release"])
    return build_report(store, chain)


def report_url(store: Store, chain: Chain) -> str:
    return f"{report_of(store, chain).url}/{REPORT_FILE}"


def build_report(store: Store, chain: Chain) -> Artifact:
    """Build the report of a chain with no release. It stays in the store, so it hides no names."""

    def make(out: Path) -> Outcome:
        from quant_pipeline.release.report.page import write_report

        seconds = seconds_taken(store, chain)
        write_report(out / REPORT_FILE, chain.request, chain.outcomes(store), seconds)
        return Outcome()

    # A stage that failed is tried again under the same key, and may then fail in another way.
    outcomes = value_digest(
        {stage: asdict(outcome) for stage, outcome in chain.outcomes(store).items()}
    )
    identity = report_identity(chain) | {"outcomes": outcomes}
    return store.build("report", identity, make, resume=False)


def seconds_taken(store: Store, chain: Chain) -> dict[str, float]:
    manifests = {stage: store.manifest(stage, key) for stage, key in chain.keys.items()}
    return {stage: manifest.seconds for stage, manifest in manifests.items() if manifest}


def build_plots(store: Store, chain: Chain) -> Artifact:
    """Build the plots for Dagster's UI. The artifact's facts map each name to a Markdown image."""

    def make(out: Path) -> Outcome:
        from quant_pipeline.release.report.plots import plots_as_markdown

        facts = chain.facts(store)
        return Outcome(plots_as_markdown(facts))

    return store.build("plots", report_identity(chain), make, resume=False)


def report_identity(chain: Chain) -> dict[str, Any]:
    """Return the cache key of a model card or report: the request and every upstream artifact."""
    return {
        "version": report.VERSION,
        "request": chain.request.model_dump(exclude=UNQUOTED),
        "inputs": chain.keys,
        "libraries": libraries.versions(libraries.REPORTING),
    }
