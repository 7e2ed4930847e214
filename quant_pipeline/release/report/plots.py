"""Draw a run's plots, for the report and for Dagster. They contain none of the user's text."""

import base64
import io
import math
from collections import defaultdict
from collections.abc import Callable
from itertools import cycle
from typing import TYPE_CHECKING, Any

from quant_pipeline.formats import FORMATS, SOURCE
from quant_pipeline.release.report.figures import engines_of, headline_numbers
from quant_pipeline.schema.facts import Facts, GroupFacts

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A format, its bytes and its KL.
Point = tuple[str, float, float]
# A checkpoint's number in a table, its bytes, its KL and the ends of that KL's interval.
NumberedPoint = tuple[int, float, float, list[float]]

# Okabe and Ito's palette, which colour-blind readers can tell apart.
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9")
BLUE, ORANGE, GREEN, RED = PALETTE[:4]
GREY, INK = "#9aa3ad", "#1c2430"
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "text.color": INK,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceff2",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    # Otherwise an SVG's ids are random, and the same facts would give other bytes.
    "svg.hashsalt": "quant-pipeline",
}


def plots_as_markdown(facts: Facts) -> dict[str, str]:
    return {name: f"![{name}]({uri})" for name, uri in draw_plots(facts, "png").items()}


def draw_plots(facts: Facts, kind: str) -> dict[str, str]:
    """Return a data URI for each plot that the facts allow. `kind` is "png" or "svg"."""
    uris = {name: _drawn(draw, facts, size, kind) for name, (draw, size) in PLOTS.items()}
    return {name: uri for name, uri in uris.items() if uri}


def comparison_as_markdown(points: list[Point]) -> str:
    return f"![size against KL]({_drawn(_formats, points, (5.6, 3.4), 'png')})"


def intervals_as_svg(points: list[NumberedPoint]) -> str | None:
    return _drawn(_numbered, points, (5.6, 3.4), "svg")


def _drawn(
    draw: Callable[["Figure", Any], bool], values: Any, size: tuple[float, float], kind: str
) -> str | None:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=size, dpi=96)
        return as_data_uri(figure, kind) if draw(figure, values) else None


def as_data_uri(figure: "Figure", kind: str) -> str:
    media, file = {"png": "image/png", "svg": "image/svg+xml"}[kind], io.BytesIO()
    figure.savefig(file, format=kind, metadata={"Date": None})
    return f"data:{media};base64,{base64.b64encode(file.getvalue()).decode()}"


def _formats(figure: "Figure", points: list[Point]) -> bool:
    axes = figure.subplots()
    for (format, size, kl), colour, marker in zip(points, cycle(PALETTE), cycle("osD^v")):
        axes.plot(size / 1e6, kl, label=format, **_dots(marker, colour, 8))
    axes.margins(0.15)
    axes.locator_params(axis="x", nbins=4)  # Sizes have many digits, and would run together.
    axes.set(xlabel="Size (MB)", ylabel="KL (nats per token)", ylim=(0, None))
    figure.legend(loc="outside right upper")
    return True


def _numbered(figure: "Figure", points: list[NumberedPoint]) -> bool:
    if not points:
        return False
    axes = figure.subplots()
    for (number, size, kl, (low, high)), colour in zip(points, cycle(PALETTE)):
        axes.vlines(size / 1e6, low, high, color=colour)
        axes.plot(size / 1e6, kl, **_dots("o", colour, 7))
        axes.annotate(f"#{number}", (size / 1e6, kl), (7, -3), textcoords="offset points")
    axes.margins(0.15)
    axes.set(xlabel="Size (MB)", ylabel="KL (nats per token)", ylim=(0, None))
    return True


def _layers(figure: "Figure", facts: Facts) -> bool:
    """Plot the error after each decoder layer, above the formats of that layer's weights."""
    panels: list[tuple[Callable[[Any, Any], None], Any, int]] = [
        (_layer_errors, facts.get("load_test", {}).get("layer_error"), 3),
        (_layer_formats, facts.get("search", {}).get("groups"), 1),
    ]
    if not (panels := [panel for panel in panels if panel[1]]):
        return False
    heights = [height for _, _, height in panels]
    column = figure.subplots(len(panels), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    for axes, (draw, values, _) in zip(column, panels, strict=True):
        draw(axes, values)
    column[-1].set_xlabel("Decoder layer")
    column[-1].locator_params(axis="x", integer=True)
    return True


def _layer_errors(axes: Any, errors: list[float]) -> None:
    axes.plot([100 * error for error in errors], "o-", color=INK, markersize=3, linewidth=1.4)
    axes.set(ylabel="Error in the output (%)", ylim=(0, None))


def _layer_formats(axes: Any, groups: list[GroupFacts]) -> None:
    weights: dict[str, dict[int, int]] = defaultdict(lambda: defaultdict(int))
    for group in groups:
        weights[group["format"]][group["layer"]] += group["weights"]
    layers = sorted({group["layer"] for group in groups})
    totals = [sum(by_layer[layer] for by_layer in weights.values()) for layer in layers]
    narrowest_first = sorted(
        weights, key=lambda f: math.inf if f == SOURCE else FORMATS[f].weights.bits
    )
    bottoms = [0.0] * len(layers)
    for format, colour in zip(narrowest_first, cycle(PALETTE)):
        shares = [100 * weights[format][at] / n for at, n in zip(layers, totals, strict=True)]
        colour, label = (GREY, "unquantized") if format == SOURCE else (colour, format)
        axes.bar(layers, shares, 0.85, bottom=bottoms, color=colour, label=label)
        bottoms = [bottom + share for bottom, share in zip(bottoms, shares, strict=True)]
    axes.set(ylabel="Weights (%)", ylim=(0, 100), yticks=(0, 100))
    axes.grid(False)
    axes.legend(loc="lower right", bbox_to_anchor=(1, 0.98), ncols=3, borderpad=0)


def _curve(figure: "Figure", facts: Facts) -> bool:
    """Plot KL against bits, as the search predicted and measured it, and as exported."""
    curve, numbers = facts.get("search", {}).get("curve") or {}, headline_numbers(facts)
    measured = curve.get("measured", [])
    final = {
        key: [{"bits": numbers["bits"], "kl": numbers[key]}]
        for key in ("kl", "nearest_kl")
        if key in numbers and "bits" in numbers
    }
    series = [
        ("Predicted", curve.get("predicted"), {"color": BLUE}),
        ("Measured by the search", measured, _dots("o", BLUE, 5)),
        ("Chosen plan", [p for p in measured if p["label"] == "chosen"], _ring(ORANGE)),
        ("RTN, held-out data", final.get("nearest_kl"), _dots("X", GREY, 8)),
        ("This checkpoint, held-out data", final.get("kl"), _dots("*", RED, 12)),
    ]
    if not any(points for _, points, _ in series):
        return False
    axes = figure.subplots()
    for label, points, style in series:
        if points:
            axes.plot([p["bits"] for p in points], [p["kl"] for p in points], label=label, **style)
    if not curve:
        axes.set_xlim(numbers["bits"] - 1, numbers["bits"] + 2)
    axes.set(
        xlabel="Bits per weight", ylabel="KL (nats per token)", ylim=(0, 1.1 * axes.get_ylim()[1])
    )
    # Frame the legend, so that its markers aren't mistaken for measurements.
    axes.legend(frameon=True, framealpha=1)
    return True


def _latency(figure: "Figure", facts: Facts) -> bool:
    """Plot median and p99 latency, and throughput, at each level of concurrency."""
    runs = [
        (label, levels)
        for name, engine in engines_of(facts).items()
        for label, levels in (
            (name, engine.get("load")),
            (f"{name}, original", engine.get("original_load")),
        )
        if levels
    ]
    if not runs:
        return False
    panels = {
        "First token (ms)": ("first_token_ms", "first_token_p99_ms"),
        "Each later token (ms)": ("token_ms", "token_p99_ms"),
        "Tokens per second": ("tokens_per_second", None),
    }
    row = figure.subplots(1, len(panels))
    for axes, (title, (median, p99)) in zip(row, panels.items(), strict=True):
        for index, (label, levels) in enumerate(runs):
            colour = PALETTE[index % len(PALETTE)]
            at = [level["concurrency"] for level in levels]
            axes.plot(at, _values(levels, median), "o-", color=colour, markersize=4, label=label)
            if p99:
                axes.plot(at, _values(levels, p99), ":", color=colour, label=f"{label}, p99")
        axes.set_xscale("log", base=2)
        axes.set_xticks(at, map(str, at))
        axes.set(xlabel="Concurrent requests", ylim=(0, None))
        axes.set_title(title, loc="left", fontsize=9)
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside upper right", ncols=4)
    return True


def _values(levels: list[dict[str, Any]], key: str) -> list[float]:
    # A level at which every request failed has no figures.
    return [math.nan if level.get(key) is None else level[key] for level in levels]


def _dots(marker: str, colour: str, size: int) -> dict[str, Any]:
    return {"linestyle": "", "marker": marker, "color": colour, "markersize": size}


def _ring(colour: str) -> dict[str, Any]:
    return _dots("o", colour, 11) | {"markerfacecolor": "none", "markeredgewidth": 1.8}


# A plot's function draws nothing and returns False if the facts for it are missing.
PLOTS: dict[str, tuple[Callable[["Figure", Facts], bool], tuple[float, float]]] = {
    "layers": (_layers, (5.6, 3.4)),
    "curve": (_curve, (5.6, 3.4)),
    "latency": (_latency, (11.4, 2.9)),
}
