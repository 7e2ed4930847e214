"""Count the bits that a plan stores, and refuse `--bits` budgets that are impossible.

With `active`, a function counts what decoding one token reads, as `--active-bits` does.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from quant_pipeline.checkpoint.config import experts_per_token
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


def multiplicity(inventory: Inventory, active: bool) -> Callable[[Linear], int]:
    """Return how many times each linear layer counts toward a mean.

    Of every `count` tokens, a routed expert gets `chosen` on average. Uneven routing doesn't
    change the mean, because all of a layer's experts have one shape and one format.
    """
    if not active:
        return lambda _: 1
    count = 1 + max(linear.expert or 0 for linear in inventory.linears.values())
    chosen = experts_per_token(inventory.config.to_dict())
    if count > 1 and not chosen:
        raise Refusal(
            "The config doesn't say how many experts a token is routed to.",
            "Use --bits in place of --active-bits.",
        )
    return lambda linear: count if linear.expert is None else min(chosen or 1, count)


def stored_bits(inventory: Inventory, spec: QuantSpec, linear: Linear, format_name: str) -> int:
    """Return the bits of one linear layer's codes and all its scales."""
    bits = matrix_bits(inventory, spec, linear, format_name)
    if format_name == SOURCE:
        return bits
    format = FORMATS[format_name]
    return bits + SCALAR_BITS * (format.weights.global_scale + format.has_input_scale)


def layout_extras(
    inventory: Inventory, spec: QuantSpec, integers_only: bool = False, active: bool = False
) -> int:
    """Return the most bits that either layout adds to codes and scales. A budget reserves them."""

    def extra(linear: Linear, format: Format) -> int:
        if not format.weights.is_integer:
            # ModelOpt's layout stores an input scale for mxfp4.
            return SCALAR_BITS * (not format.has_input_scale and not integers_only)
        # compressed-tensors stores each int4 shape, and ModelOpt a `pre_quant_scale` for some
        # layers.
        return _input_scale_bits(linear, format) or SHAPE_BITS

    plan, times = spec.plan(), multiplicity(inventory, active)
    linears = map(inventory.linears.__getitem__, plan)
    return sum(times(linear) * extra(linear, FORMATS[plan[linear.name]]) for linear in linears)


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


def counted_weights(inventory: Inventory, active: bool = False) -> int:
    times = multiplicity(inventory, active)
    return sum(
        times(linear) * linear.rows * linear.columns for linear in counted_linears(inventory)
    )


def total_bits(
    inventory: Inventory, spec: QuantSpec, plan: Mapping[str, str], active: bool = False
) -> int:
    times = multiplicity(inventory, active)
    return sum(
        times(linear) * stored_bits(inventory, spec, linear, plan.get(linear.name, SOURCE))
        for linear in counted_linears(inventory)
    )


def plan_bits(
    inventory: Inventory, spec: QuantSpec, plan: Mapping[str, str], active: bool = False
) -> float:
    """Return the plan's mean bits per weight."""
    return total_bits(inventory, spec, plan, active) / counted_weights(inventory, active)


def bit_range(inventory: Inventory, spec: QuantSpec, active: bool = False) -> tuple[float, float]:
    """Return the mean bits with no group in the higher-precision format, and with all of them.

    Per-tensor scalars are ignored here, so that `--bits 4.5` is valid for nvfp4. The layouts'
    extras for int4 are counted, because they are whole vectors.
    """
    times, weights = multiplicity(inventory, active), counted_weights(inventory, active)

    def mean(format: str) -> float:
        plan = spec.plan(format)
        return (
            sum(
                times(linear) * matrix_bits(inventory, spec, linear, plan.get(linear.name, SOURCE))
                for linear in counted_linears(inventory)
            )
            / weights
        )

    extras = layout_extras(inventory, spec, integers_only=True, active=active)
    low = mean(spec.format) + extras / weights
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


def refuse_budget_out_of_range(
    inventory: Inventory, spec: QuantSpec, bits: float | None, active: bool = False
) -> None:
    """Refuse a budget outside this model's range, given its exclusions, group size and engines."""
    low, high = bit_range(inventory, spec, active)
    pins = ", with the layers that --layer pins" if spec.pinned else ""
    _refuse_outside(bits, low, high, f"{spec.format} on this model{pins}", active)


def _refuse_outside(
    bits: float | None, low: float, high: float, subject: str, active: bool = False
) -> None:
    if bits is None or low <= bits <= high:
        return
    # Round the limits inward, so that both can be requested exactly as printed.
    low, high = math.ceil(low * 1000) / 1000, math.floor(high * 1000) / 1000
    option = "--active-bits" if active else "--bits"
    raise Refusal(
        f"{option} {bits:.12g} is impossible for {subject}: with its scales it takes a minimum of "
        f"{low:g} bits per weight, and a maximum of {high:g}.",
        f"Choose a budget from {low:g} to {high:g}, or leave {option} out for a uniform plan.",
    )
