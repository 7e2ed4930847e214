"""Lay a comparison out as tables of text, for the terminal and for the report."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import combinations

from quant_pipeline.comparison.intervals import Difference
from quant_pipeline.comparison.rows import Row
from quant_pipeline.release.report.figures import MEASURES, recovery_text, settings_text

HOW_TO_READ = (
    "Brackets hold 95% intervals, which count documents and items, not tokens. Differences are "
    "paired, and their intervals hold for all pairs at once."
)


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    # Each line starts with its checkpoint's number.
    lines: list[list[str]]
    # A sentence on the pairs that this measure doesn't separate.
    ties: str = ""


@dataclass(frozen=True)
class _Entry:
    """One checkpoint's result in one measure."""

    number: int
    name: str
    value: float
    cells: list[str]
    # Its difference from the checkpoint of a given name.
    minus: Callable[[str], Difference]


def listing(rows: list[Row]) -> Table:
    lines = [
        [str(number), row["checkpoint"], MEASURES["bytes"].show(row["bytes"]), _contents(row)]
        for number, row in enumerate(rows, 1)
    ]
    return Table("Checkpoints", ["#", "Checkpoint", "Size", "Contents"], lines)


def measures(rows: list[Row]) -> Iterator[Table]:
    finite = [(number, row) for number, row in enumerate(rows, 1) if row["kl"] is not None]
    for key, title, style, sign in (
        ("kl", "KL from the original, in nats per token", _nats(rows), 1),
        ("top1_agreement", "Top-1 agreement with the original", ".1%", -1),
    ):
        entries = [
            _Entry(
                number,
                row["checkpoint"],
                sign * row[key],
                [_with_interval(row[key], row[f"{key}_interval"], style)],
                partial(_minus, row, key, None),
            )
            for number, row in finite
        ]
        if entries:
            yield _ranking(title, ["Mean"], entries, style)
    for task, score in {task: row["tasks"][task] for row in rows for task in row["tasks"]}.items():
        entries = [
            _Entry(
                number,
                row["checkpoint"],
                -own["quantized"],
                [f"{own['quantized']:.3f}", recovery_text(own)],
                partial(_minus, row, "tasks", task),
            )
            for number, row in enumerate(rows, 1)
            if (own := row["tasks"].get(task))
        ]
        engine = next(row["task_engine"] for row in rows if row["task_engine"])
        title = (
            f"{task}: {score['metric']} on {score['items']:,} items, on {engine}. "
            f"The original scores {score['original']:.3f}"
        )
        yield _ranking(title, ["Score", "Recovery"], entries, ".3f")


def how_to_read(rows: list[Row]) -> str:
    scores = [score for row in rows for score in row["tasks"].values()]
    return f"{HOW_TO_READ} {settings_text(scores)}".strip()


def notes(rows: list[Row]) -> list[str]:
    return [f"#{number}: {note}" for number, row in enumerate(rows, 1) for note in row["notes"]]


def _minus(row: Row, key: str, task: str | None, other: str) -> Difference:
    found = row["against"][other][key]
    return found[task] if task else found


def _ranking(title: str, columns: list[str], entries: list[_Entry], style: str) -> Table:
    """Tabulate a measure in which the lowest `value` is the best."""
    if len(entries) == 1:
        return Table(title, ["#", *columns], [[str(entries[0].number), *entries[0].cells]])
    best, lines = min(entries, key=lambda entry: entry.value), []
    for entry in entries:
        cells = ["", ""]
        if entry is not best:
            gap = entry.minus(best.name)
            cells = [_with_interval(gap["difference"], gap["interval"], f"+{style}")]
            cells.append("worse" if gap["distinguishable"] else "undecided")
        lines.append([str(entry.number), *entry.cells, *cells])
    ties = ", ".join(
        f"#{first.number} and #{second.number}"
        for first, second in combinations(entries, 2)
        if not first.minus(second.name)["distinguishable"]
    )
    header = ["#", *columns, f"Against #{best.number}", ""]
    return Table(title, header, lines, ties and f"This data can't tell apart {ties}.")


def _with_interval(value: float, interval: list[float] | None, style: str) -> str:
    ends = f" ({interval[0]:{style}} to {interval[1]:{style}})" if interval else ""
    return f"{value:{style}}{ends}"


def _nats(rows: list[Row]) -> str:
    """Return a format with enough decimals for the lowest KL, which at 8 bits may be tiny."""
    return ".6f" if any(0 < (row["kl"] or 0) < 0.001 for row in rows) else ".4f"


def _contents(row: Row) -> str:
    if not row["layout"]:
        return "unquantized"
    release = f"the {row['format']} release; " if row["format"] else ""
    cache = [f"{row['kv_cache']} KV cache"] if row["kv_cache"] else []
    return f"{release}{row['layout']}: {', '.join(row['schemes'] + cache)}"
