"""Render the benchmark tables that the docs show."""

import platform
import re
import statistics
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.protocol import Protocol
from benchmarks.rows import OURS, Row, tuned

Results = dict[Row, dict[str, Any]]
NAMES = {
    ("llm-compressor", "gptq"): "llm-compressor GPTQ",
    ("llm-compressor", "autoround"): "AutoRound",
    ("llm-compressor", "autoround_defaults"): "AutoRound at its defaults",
    ("auto-round", "autoscheme"): "AutoRound AutoScheme",
    ("modelopt", "auto_quantize"): "ModelOpt `auto_quantize`",
}
# The peers that each of our methods is compared with. GPTQ is used where AutoRound has no row.
STRONGEST_FIRST = ("autoround_defaults", "autoround", "gptq")
RIVALS = {"gptq": ("gptq",), "best": STRONGEST_FIRST, "max": STRONGEST_FIRST}


def render(suite: str, protocol: Protocol, results: Results) -> str:
    scored = {row: result for row, result in results.items() if "score" in result}
    counts = sorted({row.samples or protocol.samples for row in results} or {protocol.samples})
    samples = " or ".join(map(str, counts))
    parts = [
        f"{protocol.model}, calibrated on {samples} x {protocol.length} tokens of "
        f"`{Path(protocol.calibration).name}` and scored on {protocol.windows} x "
        f"{protocol.length} of `{Path(protocol.evaluation).name}`. Device: {protocol.device} "
        f"({_processor()}). Threads: {protocol.threads}."
        + " The peers multiply in float32 if the CPU emulates bfloat16." * protocol.widen
        + " AutoRound's NVFP4 rounding is compiled." * protocol.fuse,
        {"mixed": _mixed_table, "noise": _noise_table}.get(suite, _uniform_table)(scored),
        *(_plans_table(row, result) for row, result in results.items() if "plans" in result),
        *(f"`{row.name}` stopped: {r['error']}" for row, r in results.items() if "error" in r),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def write_into(page: Path, suite: str, tables: str) -> None:
    section = rf"(?s)(?<=<!-- {suite} -->\n).*(?=<!-- end of {suite} -->)"
    page.write_text(re.sub(section, lambda _: tables, page.read_text()))


def _uniform_table(results: Results) -> str:
    def cells(row: Row) -> list[str]:
        result, ratios = results[row], ["", "", ""]
        peer = replace(row, tool="llm-compressor", fold=False)
        rivals = [replace(peer, method=method) for method in RIVALS.get(row.method, ())]
        rival = next((candidate for candidate in rivals if candidate in results), None)
        if row.tool == OURS and rival is not None:
            theirs = results[rival]
            ratios = [
                _name(rival),
                f"{result['score']['kl'] / theirs['score']['kl']:.2f}",
                f"{result['quantize_cpu_seconds'] / theirs['quantize_cpu_seconds']:.2f}",
            ]
        return [_format(row), _name(row), _kl(result["score"]), *_costs(result), *ratios]

    columns = ["Format", "Method", "KL", "Quantizing, CPU s", "Whole run, CPU s", "Peak GB"]
    return _table([*columns, "Against", "KL ratio", "Time ratio"], list(map(cells, results)))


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
    costs = ["Quantizing, CPU s", "Whole run, CPU s", "Peak GB"]
    return _table(columns + costs, list(map(cells, results)))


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


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.machine()
