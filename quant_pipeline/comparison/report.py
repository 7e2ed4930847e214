"""Write a comparison's report, which is one HTML file that loads nothing."""

from pathlib import Path

from quant_pipeline.comparison import tables
from quant_pipeline.comparison.rows import Comparison
from quant_pipeline.release.report.plots import intervals_as_svg
from quant_pipeline.release.report.rendering import render


def write_report(file: Path, comparison: Comparison) -> None:
    rows = comparison.rows
    points = [
        (number, row["bytes"], row["kl"], row["kl_interval"] or [row["kl"]] * 2)
        for number, row in enumerate(rows, 1)
        if row["kl"] is not None
    ]
    page = render(
        "comparison.html",
        comparison=comparison,
        listing=tables.listing(rows),
        measures=[*tables.measures(rows)],
        notes=[*comparison.warnings, *tables.notes(rows)],
        how_to_read=tables.how_to_read(rows),
        plot=intervals_as_svg(points),
    )
    file.write_text(page, encoding="utf-8", errors="replace")
