"""Render the benchmark tables that the docs show."""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

from benchmarks.protocol import Protocol
from benchmarks.rows import OURS, Row, by_default, tuned

Results = dict[Row, dict[str, Any]]
NAMES = {
    ("llm-compressor", "gptq"): "llm-compressor GPTQ",
    ("llm-compressor", "autoround"): "AutoRound",
    ("llm-compressor", "autoround_defaults"): "AutoRound at its defaults",
    ("auto-round", "autoscheme"): "AutoRound AutoScheme",
    ("modelopt", "auto_quantize"): "ModelOpt `auto_quantize`",
}
# The suites whose rows get paired intervals.
PAIRED = ("uniform", "experts", "active", "rivals")
# The page that holds each section. The other suites are only printed.
PAGES = {
    "uniform": "docs/benchmarks.md",
    "experts": "docs/benchmarks.md",
    "active": "docs/mixed-precision.md",
    "mixed": "docs/mixed-precision.md",
    "headline": "README.md",
}
COSTS = ["Quantizing, CPU s", "Whole run, CPU s", "Peak GB"]


def grouped(rows: Iterable[Row], key: Callable[[Row], Hashable]) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return [*groups.values()]


def render(suite: str, protocol: Protocol, results: Results) -> dict[str, str]:
    """Return the text of each section that a suite fills."""
    scored = {row: result for row, result in results.items() if "score" in result}
    tables = {"mixed": _mixed_table, "noise": _noise_table, "active": _active_table}
    parts = [
        _method(protocol, results),
        tables.get(suite, _paired_table)(scored),
        _ties(scored) if suite not in tables else "",
        *(_plans_table(row, result) for row, result in results.items() if "plans" in result),
        *(f"`{row.name}` stopped: {r['error']}" for row, r in results.items() if "error" in r),
    ]
    sections = {suite: "\n\n".join(filter(None, parts)) + "\n"}
    return sections | ({"headline": _headline(scored) + "\n"} if suite == "uniform" else {})


def write_into(page: Path, suite: str, tables: str) -> None:
    section = rf"(?s)(?<=<!-- {suite} -->\n).*(?=<!-- end of {suite} -->)"
    page.write_text(re.sub(section, lambda _: tables, page.read_text()))


def _method(protocol: Protocol, results: Results) -> str:
    samples = sorted({row.samples or protocol.samples for row in results})
    processors = sorted({result["processor"] for result in results.values()})
    return (
        f"{protocol.model}, calibrated on {' or '.join(map(str, samples))} x {protocol.length} "
        f"tokens of `{Path(protocol.calibration).name}` and scored on {protocol.windows} x "
        f"{protocol.length} of `{Path(protocol.evaluation).name}`. Device: {protocol.device} "
        f"({', '.join(processors)}). Threads: {protocol.threads}. Rows at once: {protocol.jobs}."
        + " The peers multiply in float32 if the CPU emulates bfloat16." * protocol.widen
        + " AutoRound's NVFP4 rounding is compiled." * protocol.fuse
    )


def _paired_table(results: Results) -> str:
    """Hold each of our rows against its format's best peer or, if no peer ran, against `best`."""
    has_peers = any(row.tool != OURS for row in results)

    def is_yardstick(row: Row) -> bool:
        return row.tool != OURS if has_peers else row.method == "best"

    def cells(row: Row) -> list[str]:
        score = results[row]["score"]
        others = [
            results[one]["score"] for one in results if one.group == row.group and is_yardstick(one)
        ]
        ratio = ""
        if others and not is_yardstick(row):
            ratio = _ratio(score, min(others, key=lambda other: other["kl"]))
        kl = _with_interval(score["kl"], score["kl_interval"], "#.3g")
        return [_format(row), _name(row), kl, ratio, *_costs(results[row])]

    against = "the best peer" if has_peers else "`best`"
    return _table(["Format", "Method", "KL", f"Ratio to {against}", *COSTS], [*map(cells, results)])


def _active_table(results: Results) -> str:
    def cells(row: Row) -> list[str]:
        result, by_size = results[row], results[replace(row, active=False)]
        budget = f"active-bits {by_size['active_bits']:.3f}" if row.active else f"bits {row.bits:g}"
        ratio = _ratio(result["score"], by_size["score"]) if row.active else ""
        bits = (f"{result[key]:.3f}" for key in ("bits", "active_bits"))
        return [_format(row), _name(row), f"`--{budget}`", *bits, _kl(result["score"]), ratio]

    columns = ["Format", "Method", "Budget", "Bits", "Active bits", "KL", "Ratio"]
    return _table(columns, [cells(row) for row in results if replace(row, active=False) in results])


def _ratio(score: dict[str, Any], other: dict[str, Any]) -> str:
    """Return the ratio of two KLs, with the interval of their paired difference."""
    gaps = score["against"][other["checkpoint"]]["kl"]["interval"]
    return _with_interval(
        score["kl"] / other["kl"], [1 + gap / other["kl"] for gap in gaps or ()], ".2f"
    )


def _ties(results: Results) -> str:
    def are_tied(first: Row, second: Row) -> bool:
        against = results[first]["score"]["against"][results[second]["score"]["checkpoint"]]
        return not against["kl"]["distinguishable"]

    ties = [
        f"- {_format(first)}: {_name(first)} and {_name(second)}".replace("**", "")
        for group in grouped(results, lambda row: row.group)
        for first, second in combinations(group, 2)
        if are_tied(first, second)
    ]
    return "\n".join(["This data can't tell these pairs apart:", "", *ties]) if ties else ""


def _headline(results: Results) -> str:
    """Return the README's table, which has a column for each format."""
    plain = [row for row in results if not row.rotate]
    formats, lines = [*dict.fromkeys(row.format for row in plain)], {}
    for row in sorted(plain, key=lambda row: row.tool == OURS):
        folds = row.fold and row != by_default(row.method, row.format)
        ours = f"quant-pipeline `--method {row.method}{' --fold' * folds}`"
        line = lines.setdefault(ours if row.tool == OURS else _name(row), {})
        line[row.format] = _kl(results[row]["score"])
    cells = [[name, *(line.get(one, "") for one in formats)] for name, line in lines.items()]
    return _table(["Method", *(f"`{format}`" for format in formats)], cells)


def _mixed_table(results: Results) -> str:
    def cells(row: Row) -> list[str]:
        result, uniform = (
            results[row],
            results.get(Row(OURS, row.method, row.format, fold=row.fold)),
        )
        budget = f"{row.bits:g} bits" if row.bits else f"KL {row.max_kl:g}" if row.max_kl else ""
        return [
            _format(row),
            budget,
            _name(row)
            + (", calibration reused" * ("calibrated_model" in result.get("reused", ()))),
            f"{result['bits']:.3f}",
            _kl(result["score"]),
            f"{result['score']['kl'] / uniform['score']['kl']:.2f}" if uniform else "",
            f"{result['reported_kl']:#.3g}" if "reported_kl" in result else "",
            *_costs(result),
        ]

    columns = ["Format", "Budget", "Method", "Bits", "KL", "Of uniform", "Reported KL"]
    return _table(columns + COSTS, list(map(cells, results)))


def _noise_table(results: Results) -> str:
    kls: dict[Row, list[float]] = {}
    for row, result in results.items():
        kls.setdefault(replace(row, seed=0), []).append(result["score"]["kl"])
    rows = [
        [
            _format(row),
            _name(row),
            ", ".join(f"{kl:#.3g}" for kl in by_seed),
            f"{statistics.stdev(by_seed) / statistics.fmean(by_seed):.1%}"
            if len(by_seed) > 1
            else "",
        ]
        for row, by_seed in kls.items()
    ]
    return _table(["Format", "Method", "KL, by seed", "Standard deviation"], rows)


def _plans_table(row: Row, result: dict[str, Any]) -> str:
    rows = [[name, f"{plan['bits']:.3f}", _kl(plan)] for name, plan in result["plans"].items()]
    codes = "folded " * tuned(row.method, row.format).fold + f"`{row.method}` codes"
    title = f"Plans for {_format(row)} at {row.bits:g} bits, all on our {codes}"
    return f"{title}:\n\n{_table(['Plan', 'Bits', 'KL'], rows)}"


def _table(columns: list[str], rows: list[list[str]]) -> str:
    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    lines = [line(columns), line("---" for _ in columns), *map(line, rows)]
    return "\n".join(lines) if rows else ""


def _format(row: Row) -> str:
    rotation = f", rotated by {row.rotate}" if row.rotate else ""
    return f"`{row.format}`{rotation}" + (f", {row.samples} samples" if row.samples else "")


def _name(row: Row) -> str:
    return NAMES.get((row.tool, row.method), f"**`{row.method}`**") + ", folded" * row.fold


def _kl(score: dict[str, float]) -> str:
    return f"{score['kl']:#.3g}"


def _costs(result: dict[str, Any]) -> list[str]:
    seconds = [f"{result[key]:.0f}" for key in ("quantize_cpu_seconds", "cpu_seconds")]
    return [*seconds, f"{result['peak_gigabytes']:.1f}"]


def _with_interval(value: float, interval: list[float] | None, style: str) -> str:
    ends = f" ({interval[0]:{style}} to {interval[1]:{style}})" if interval else ""
    return f"{value:{style}}{ends}"
