"""Count the bits that a plan stores, and refuse `--bits` budgets that are impossible."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

from quant_pipeline.engines.trtllm import needs_pre_quant_scale
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import FORMATS, SOURCE, Format
from quant_pipeline.formats.scheme import SCALE_BITS
from quant_pipeline.schema.spec import QuantSpec

if TYPE_CHECKING:
    from quant_pipeline.models.inventory import Inventory, Linear

HALF_PRECISION_BITS = 16
WIDEST_SOURCE_BITS = 32
SCALAR_BITS = 32
SHAPE_BITS = 128


def stored_bits(inventory: Inventory, spec: QuantSpec, linear: Linear, format_name: str) -> int:
    """Return the bits of one linear layer's codes and all its scales."""
    bits = matrix_bits(inventory, spec, linear, format_name)
    if format_name == SOURCE:
        return bits
    format = FORMATS[format_name]
    return bits + SCALAR_BITS * (format.weights.global_scale + format.has_input_scale)


def layout_extras(inventory: Inventory, spec: QuantSpec, integers_only: bool = False) -> int:
    """Return the most bits that either layout adds to codes and scales. A budget reserves them."""

    def extra(linear: Linear, format: Format) -> int:
        if not format.weights.is_integer:
            # ModelOpt's layout stores an input scale for mxfp4.
            return SCALAR_BITS * (not format.has_input_scale and not integers_only)
        # compressed-tensors stores each int4 shape, and ModelOpt a `pre_quant_scale` for some
        # layers.
        return _input_scale_bits(linear, format) or SHAPE_BITS

    plan = spec.plan()
    return sum(extra(inventory.linears[name], FORMATS[plan[name]]) for name in plan)


def modelopt_extra_bits(inventory: Inventory, plan: Mapping[str, str]) -> float:
    """Return the bits per weight that ModelOpt's `pre_quant_scale` adds for unfused int4 layers."""
    quantized = (name for name in plan if plan[name] != SOURCE)
    extra = sum(_input_scale_bits(inventory.linears[n], FORMATS[plan[n]]) for n in quantized)
    return extra / counted_weights(inventory)


def _input_scale_bits(linear: Linear, format: Format) -> int:
    return HALF_PRECISION_BITS * linear.columns * needs_pre_quant_scale(linear.name, format)


def matrix_bits(inventory: Inventory, spec: QuantSpec, linear: Linear, format_name: str) -> int:
    """Return the bits of one linear layer's codes and block scales, without per-tensor scalars."""
    weights = linear.rows * linear.columns
    if format_name == SOURCE:
        return weights * inventory.dtype.itemsize * 8
    quantizer = spec.scheme(format_name).weights
    scales = math.prod(quantizer.scale_grid(linear.rows, linear.columns))
    return weights * quantizer.element.bits + scales * SCALE_BITS[quantizer.scale_type]


def counted_linears(inventory: Inventory) -> list[Linear]:
    """Return the linear layers that count toward mean bits. Excluded ones do, but routers don't."""
    return [linear for linear in inventory.linears.values() if linear.kept is None]


def counted_weights(inventory: Inventory) -> int:
    return sum(linear.rows * linear.columns for linear in counted_linears(inventory))


def total_bits(inventory: Inventory, spec: QuantSpec, plan: Mapping[str, str]) -> int:
    return sum(
        stored_bits(inventory, spec, linear, plan.get(linear.name, SOURCE))
        for linear in counted_linears(inventory)
    )


def plan_bits(inventory: Inventory, spec: QuantSpec, plan: Mapping[str, str]) -> float:
    """Return the plan's mean bits per weight."""
    return total_bits(inventory, spec, plan) / counted_weights(inventory)


def bit_range(inventory: Inventory, spec: QuantSpec) -> tuple[float, float]:
    """Return the mean bits with no group in the higher-precision format, and with all of them.

    Per-tensor scalars are ignored here, so that `--bits 4.5` is valid for nvfp4. The layouts'
    extras for int4 are counted, because they are whole vectors.
    """

    def mean(format: str) -> float:
        plan = spec.plan(format)
        return sum(
            matrix_bits(inventory, spec, linear, plan.get(linear.name, SOURCE))
            for linear in counted_linears(inventory)
        ) / counted_weights(inventory)

    extras = layout_extras(inventory, spec, integers_only=True)
    low = mean(spec.format) + extras / counted_weights(inventory)
    return low, max(low, mean(spec.wider or spec.format))


def refuse_impossible_budget(format_name: str, bits: float | None) -> None:
    """Refuse a budget that no model could meet in this format, and name the usual range.

    Exclusions raise the maximum, and so do engines whose higher-precision format is the source's
    dtype. A budget above the usual range is therefore checked later, against the model's own range.
    """
    format = FORMATS[format_name]
    if bits is not None and not format.weights.bits <= bits <= WIDEST_SOURCE_BITS:
        high = HALF_PRECISION_BITS if format.wider == SOURCE else FORMATS[format.wider].weights.bits
        _refuse_outside(bits, format.weights.bits, high, format_name)


def refuse_budget_out_of_range(inventory: Inventory, spec: QuantSpec, bits: float | None) -> None:
    """Refuse a budget outside this model's range, given its exclusions, group size and engines."""
    low, high = bit_range(inventory, spec)
    pins = ", with the layers that --layer pins" if spec.pinned else ""
    _refuse_outside(bits, low, high, f"{spec.format} on this model{pins}")


def _refuse_outside(bits: float | None, low: float, high: float, subject: str) -> None:
    if bits is None or low <= bits <= high:
        return
    # Round the limits inward, so that both can be requested exactly as printed.
    low, high = math.ceil(low * 1000) / 1000, math.floor(high * 1000) / 1000
    raise Refusal(
        f"--bits {bits:.12g} is impossible for {subject}: with its scales it takes a minimum of "
        f"{low:g} bits per weight, and a maximum of {high:g}.",
        f"Choose a budget from {low:g} to {high:g}, or leave --bits out for a uniform plan.",
    )
