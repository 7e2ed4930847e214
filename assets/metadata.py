"""Converts findings and facts to Dagster metadata. Users' text is never passed as Markdown."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, get_args

import dagster as dg

from quant_pipeline.release.report.check_status import CheckStatus
from quant_pipeline.release.stored_reports import build_plots
from quant_pipeline.schema.findings import Finding, Severity
from quant_pipeline.store.artifacts import Artifact, Store
from quant_pipeline.store.chain import Chain

# The metadata key under which a materialization stores the chain for the next step.
CHAIN = "chain"
MAX_ROWS = 100
# Dagster can show only a pass, an error or a warning. A check with any other status is not
# reported, and Dagster shows it as skipped.
DESCRIPTIONS = {
    "passed": None,
    "failed": None,
    "warning": "A warning, which blocks nothing: see the findings.",
    "unchecked": "Not fully checked, which blocks nothing: see the findings.",
}


def check_result(name: str, status: CheckStatus, findings: list[Finding]) -> dg.AssetCheckResult:
    worst_first = sorted(findings, key=lambda finding: get_args(Severity).index(finding.severity))
    rows = [asdict(finding) for finding in worst_first]
    return dg.AssetCheckResult(
        check_name=name,
        passed=status == "passed",
        severity=dg.AssetCheckSeverity["ERROR" if status in ("passed", "failed") else "WARN"],
        description=DESCRIPTIONS[status],
        metadata={"findings": table(rows)} if findings else {},
    )


def table(rows: Sequence[Mapping[str, Any]]) -> dg.TableMetadataValue:
    """Build a table from rows that all have the same keys. A value may be None."""
    records = [dg.TableRecord(row) for row in rows[:MAX_ROWS]]
    return dg.MetadataValue.table(records, dg.TableSchema(list(map(dg.TableColumn, rows[0]))))


def provenance(
    chain: Chain, artifact: Artifact, reused: bool, seconds: float, cpu_seconds: float
) -> dict[str, Any]:
    return {
        "revision": chain.request.revision,
        "artifact": dg.MetadataValue.path(artifact.url),
        "reused": reused,
        "seconds": round(seconds, 2),
        "cpu_seconds": round(cpu_seconds, 2),
        CHAIN: dg.MetadataValue.json(chain.as_json()),
    }


def plots(store: Store, chain: Chain) -> dict[str, Any]:
    pictures = build_plots(store, chain).outcome.facts
    return {f"plot/{name}": dg.MetadataValue.md(picture) for name, picture in pictures.items()}


def figures(facts: Mapping[str, Any]) -> dict[str, Any]:
    """Return the scalar facts, with floats rounded. Dagster plots numbers over materializations."""
    scalars = {name: value for name, value in facts.items() if isinstance(value, int | float | str)}
    return {name: float(f"{v:.4g}") if isinstance(v, float) else v for name, v in scalars.items()}
