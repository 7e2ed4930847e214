"""What is asked of the twin, so that it meets all that the model will."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from quant_pipeline.formats import FORMATS, SOURCE
from quant_pipeline.formats.scheme import FP8_BLOCKS
from quant_pipeline.models.inventory import Inventory, Linear
from quant_pipeline.models.twin_sizes import WIDTH
from quant_pipeline.planning.bits import bit_range
from quant_pipeline.planning.shapes import misfit
from quant_pipeline.recipe import Recipe
from quant_pipeline.request import Request

LENGTH = 48  # Three sliding windows.
SEQUENCES = {"calibration": 8, "search": 2, "held_out": 8}


def twin_width(recipe: Recipe) -> int:
    """Twice the least if a kernel works in tiles: keys are half as wide as the model."""
    weights = [FORMATS[name].weights for name in recipe.formats]
    return WIDTH * (2 if any(one is FP8_BLOCKS or one.scales_in_fp8 for one in weights) else 1)


def twin_recipe(recipe: Recipe, model: Inventory, twin: Inventory) -> Recipe:
    """Treat the same kinds of linear in the same ways.

    A kind with several fates has them in turn, from the twin's last layer back.
    """
    fates: dict[str, dict[str | None, None]] = defaultdict(dict)
    # None is the fate of those that the search may widen.
    own = dict.fromkeys(recipe.linears) | dict(recipe.pinned)
    for linear in model.linears.values():
        fates[linear.role][own.get(linear.name, SOURCE)] = None
    layers: dict[str, set[int]] = defaultdict(set)
    for linear in twin.linears.values():
        layers[linear.role].add(linear.layer)

    def fate(linear: Linear) -> str | None:
        turns = sorted(fates[linear.role] or [None], key=lambda one: (one == SOURCE, one or ""))
        return turns[sum(layer > linear.layer for layer in layers[linear.role]) % len(turns)]

    def fits(linear: Linear, format: str) -> bool:
        return format != SOURCE and not misfit(linear, recipe.scheme(format).weights, (), {}, 1)

    by_group = {linear.group: fate(linear) for linear in twin.linears.values()}
    for linear in twin.linears.values():
        if linear.kept or not fits(linear, by_group[linear.group] or recipe.format):
            by_group[linear.group] = SOURCE
    chosen = {name: by_group[one.group] for name, one in twin.linears.items()}
    return replace(
        recipe,
        linears=tuple(name for name in chosen if chosen[name] != SOURCE),
        pinned={name: format for name, format in chosen.items() if format and format != SOURCE},
        head=recipe.head if recipe.head and fits(twin.head, recipe.head) else None,
        rotate=recipe.rotate and min(recipe.rotate, WIDTH),
    )


def twin_request(request: Request, recipe: Recipe, twin: Inventory) -> Request:
    """The twin has neither the model's proportions nor its quality, so budgets don't carry over."""
    bits = sum(bit_range(twin, recipe)) / 2 if request.has_budget else None
    changes: dict[str, Any] = {
        "bits": bits,
        "max_kl": None,
        "tp": 1,
        "rotate": recipe.rotate,
        "exclude": [],
        "layer": [],
    }
    size = {"samples": SEQUENCES["calibration"], "length": LENGTH}
    return request.model_copy(update=changes | size)
