"""What a plan costs in bits, and which budgets are possible."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

from quant_pipeline.errors import Refusal
from quant_pipeline.formats import FORMATS, SOURCE, get_format
from quant_pipeline.recipe import Recipe

if TYPE_CHECKING:
    from quant_pipeline.models.inventory import Inventory, Linear

HALF_PRECISION_BITS = 16
SCALAR_BITS = 32
SHAPE_BITS = 128


def stored_bits(inventory: Inventory, recipe: Recipe, linear: Linear, format_name: str) -> int:
    """One linear layer's codes and scales."""
    bits = _matrix_bits(inventory, recipe, linear, format_name)
    if format_name == SOURCE:
        return bits
    format = FORMATS[format_name]
    return bits + SCALAR_BITS * (format.has_tensor_scale + format.has_input_scale)


def layout_extras(inventory: Inventory, recipe: Recipe) -> int:
    """The most that either layout adds to a plan's codes and scales. A budget reserves it."""
    format = FORMATS[recipe.format]
    if not format.is_integer:
        # ModelOpt's mxfp4 has an input scale.
        return len(recipe.linears) * SCALAR_BITS * (not format.has_input_scale)
    # compressed-tensors records each int4 shape. ModelOpt's unfused layers scale their inputs.
    linears = map(inventory.linears.__getitem__, recipe.linears)
    return sum(SHAPE_BITS if "+" in one.fused else 16 * one.columns for one in linears)


def _matrix_bits(inventory: Inventory, recipe: Recipe, linear: Linear, format_name: str) -> int:
    """Codes and block scales."""
    weights = linear.rows * linear.columns
    if format_name == SOURCE:
        return weights * inventory.dtype.itemsize * 8
    return math.ceil(weights * get_format(format_name, recipe.int4_group).bits)


def counted_linears(inventory: Inventory) -> list[Linear]:
    """Routers don't count towards the mean. Excluded layers do, in the source's dtype."""
    return [linear for linear in inventory.linears.values() if linear.kept is None]


def counted_weights(inventory: Inventory) -> int:
    return sum(linear.rows * linear.columns for linear in counted_linears(inventory))


def total_bits(inventory: Inventory, recipe: Recipe, plan: Mapping[str, str]) -> int:
    return sum(
        stored_bits(inventory, recipe, linear, plan.get(linear.name, SOURCE))
        for linear in counted_linears(inventory)
    )


def plan_bits(inventory: Inventory, recipe: Recipe, plan: Mapping[str, str]) -> float:
    """Mean bits a weight."""
    return total_bits(inventory, recipe, plan) / counted_weights(inventory)


def bit_range(inventory: Inventory, recipe: Recipe) -> tuple[float, float]:
    """Mean bits with no group widened, and with all of them.

    A tensor's few extra bytes are left out here, so that 4.5 bits can be asked of nvfp4.
    """

    def mean(format: str) -> float:
        plan = dict.fromkeys(recipe.linears, format)
        return sum(
            _matrix_bits(inventory, recipe, linear, plan.get(linear.name, SOURCE))
            for linear in counted_linears(inventory)
        ) / counted_weights(inventory)

    return mean(recipe.format), mean(recipe.wider or recipe.format)


def refuse_impossible_budget(format_name: str, bits: float | None) -> None:
    """Refuse what no model and no engine could give."""
    format = FORMATS[format_name]
    # Engines that can't mix weight-only layers with FP8 ones widen to the source's dtype.
    to_source = format.wider == SOURCE or format.activations is None
    high = HALF_PRECISION_BITS if to_source else FORMATS[format.wider].bits
    _refuse_outside(bits, format.bits, high, format_name)


def refuse_budget_out_of_range(inventory: Inventory, recipe: Recipe, bits: float | None) -> None:
    """The same for one model, whose exclusions, group size and engines narrow the range."""
    low, high = bit_range(inventory, recipe)
    _refuse_outside(bits, low, high, f"{recipe.format} on this model")


def _refuse_outside(bits: float | None, low: float, high: float, subject: str) -> None:
    if bits is None or low <= bits <= high:
        return
    # Rounded inwards, so that both ends can be asked for as they are printed.
    low, high = math.ceil(low * 1000) / 1000, math.floor(high * 1000) / 1000
    raise Refusal(
        f"--bits {bits:g} is impossible for {subject}: with its scales it takes a minimum of "
        f"{low:g} bits a weight, and a maximum of {high:g}.",
        f"Choose a budget from {low:g} to {high:g}, or leave --bits out for a uniform plan.",
    )
