"""Turn the measurements into one row for each checkpoint, with its differences from the others."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from quant_pipeline.comparison.candidates import Candidate
from quant_pipeline.comparison.divergence import Divergence
from quant_pipeline.comparison.intervals import Difference, Sample, difference
from quant_pipeline.data.sources import SELF
from quant_pipeline.hub.names import short_name
from quant_pipeline.schema.facts import TaskScore
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.schema.request import Request

# What `--json` prints for one checkpoint. docs/comparing.md lists the keys.
Row = dict[str, Any]
Summed = Literal["kl", "top1_agreement", "loss", "original_loss"]
# A broken model's loss is clamped to this, so that its perplexity doesn't overflow.
MAX_LOSS = 700


@dataclass(frozen=True)
class Measured:
    candidate: Candidate
    # None if its predictions are not finite.
    divergence: Divergence | None
    notes: list[str]
    # For each task, its score beside the original's, and each item's score.
    tasks: dict[str, TaskScore] = field(default_factory=dict)
    items: dict[str, list[float]] = field(default_factory=dict)
    task_engine: str | None = None


@dataclass(frozen=True)
class Comparison:
    model: str
    revision: str
    # A description of the evaluation data.
    data: str
    warnings: list[str]
    # The lowest KL comes first.
    rows: list[Row]
    report: str | None = None

    def as_json(self) -> list[Row]:
        shared = {"model": self.model, "warnings": self.warnings, "report": self.report}
        return [row | shared for row in self.rows]


def build_comparison(
    request: Request, dataset: Outcome, measured: list[Measured], left_out: list[str]
) -> Comparison:
    documents = dataset.facts["documents"]
    count, name = len({*documents}), short_name(str(request.evaluation))
    origin = "the model's own text" if request.evaluation == SELF else name
    data = f"{len(documents)} x {request.length} tokens of {origin}"
    # The description says how many sequences there are, so a shortfall needs no warning.
    findings = (finding for finding in dataset.findings if finding.subject != "held_out")
    warnings = [*left_out, *(f.message for f in findings if f.severity == "warning")]
    if count == 1 and len(documents) > 1:
        documents = [*range(len(documents))]
        warnings.append("The data is one document, so the intervals speak only for that document.")
    elif count < len(documents):
        data += f", from {count} documents"
    rows = [_row(one, measured, documents) for one in measured]
    rows.sort(key=lambda row: math.inf if row["kl"] is None else row["kl"])
    return Comparison(request.model, request.revision, data, warnings, rows)


def _row(one: Measured, everyone: list[Measured], documents: list[int]) -> Row:
    candidate, others = one.candidate, [other for other in everyone if other is not one]
    broken = [] if one.divergence else ["Its predictions are NaN or infinite."]
    return {
        "checkpoint": candidate.name,
        "revision": candidate.ref.revision,
        "format": candidate.release.format if candidate.release else None,
        "layout": candidate.layout,
        "schemes": candidate.schemes,
        "kv_cache": candidate.kv_cache,
        "bytes": candidate.bytes,
        **_quality(one.divergence, documents),
        "tasks": one.tasks,
        "task_engine": one.task_engine,
        "against": {
            other.candidate.name: _differences(one, other, len(everyone), documents)
            for other in others
        },
        "notes": [*broken, *candidate.notes, *one.notes],
    }


def _sample(divergence: Divergence, measure: Summed, documents: list[int]) -> Sample:
    return Sample.of_documents(divergence[measure], divergence["tokens"], documents)


def _quality(divergence: Divergence | None, documents: list[int]) -> Row:
    if divergence is None:
        return {"kl": None}

    def within(sample: Sample, highest: float) -> list[float] | None:
        interval = sample.interval()
        return interval and [max(interval[0], 0.0), min(interval[1], highest)]

    def perplexity(loss: Summed) -> float:
        return math.exp(min(_sample(divergence, loss, documents).mean, MAX_LOSS))

    kl, top1 = (
        _sample(divergence, "kl", documents),
        _sample(divergence, "top1_agreement", documents),
    )
    return {
        "kl": kl.mean,
        "kl_interval": within(kl, math.inf),
        "kl_p99": divergence["kl_p99"],
        "top1_agreement": top1.mean,
        "top1_agreement_interval": within(top1, 1.0),
        "perplexity": perplexity("loss"),
        "original_perplexity": perplexity("original_loss"),
        "tokens": sum(divergence["tokens"]),
        "documents": len(kl.sizes),
    }


def _differences(one: Measured, other: Measured, models: int, documents: list[int]) -> Row:
    """Return `one` minus `other`, in each measure that both have."""
    found: dict[str, Difference] = {}
    if one.divergence and other.divergence:
        measures: tuple[Summed, ...] = ("kl", "top1_agreement")
        for measure in measures:
            first, second = (
                _sample(divergence, measure, documents)
                for divergence in (one.divergence, other.divergence)
            )
            found[measure] = difference(first, second, models)
    tasks = {}
    for name in (name for name in one.items if name in other.items):
        first, second = Sample.of_items(one.items[name]), Sample.of_items(other.items[name])
        # The best score seen may be 0, or a small mean of repeats, which would claim certainty.
        full_marks = max(1.0, first.totals.max(), second.totals.max())
        tasks[name] = difference(first, second, models, unseen=float(full_marks))
    return {**found, "tasks": tasks}
