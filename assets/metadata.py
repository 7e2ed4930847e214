"""Findings and facts, as Dagster shows them. Users' text is never passed as Markdown."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import dagster as dg

from quant_pipeline.findings import Finding, passed
from quant_pipeline.stages.chain import Chain
from quant_pipeline.stages.reports import build_plots
from quant_pipeline.store.artifacts import Artifact, Store

# The entry of a materialization's metadata that the next step continues from.
CHAIN = "chain"
MAX_ROWS = 100


def check_result(name: str, findings: list[Finding] | None) -> dg.AssetCheckResult:
    """`findings` is None where an earlier check stopped the stage before this one could run."""
    if findings is None:
        return dg.AssetCheckResult(
            check_name=name, passed=False, description="Not reached: another check failed first."
        )
    errors_first = sorted(findings, key=lambda finding: finding.severity != "error")
    rows = [asdict(finding) for finding in errors_first]
    # Dagster knows only passed and failed, so what was not tried is said in words.
    unchecked = any(finding.severity == "unchecked" for finding in findings)
    return dg.AssetCheckResult(
        check_name=name,
        passed=passed(findings),
        description="Not fully checked: see the findings." if unchecked else None,
        metadata={"findings": table(rows)} if findings else {},
    )


def table(rows: Sequence[Mapping[str, Any]]) -> dg.TableMetadataValue:
    """The rows have the same keys, and may hold None."""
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
    drawn = build_plots(store, chain).outcome.facts
    return {f"plot/{name}": dg.MetadataValue.md(picture) for name, picture in drawn.items()}


def figures(facts: Mapping[str, Any]) -> dict[str, Any]:
    """The facts that are a single value. Dagster plots the numbers across materializations."""
    return {name: value for name, value in facts.items() if isinstance(value, int | float | str)}
