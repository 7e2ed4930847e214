"""What a plan costs in bits, and which budgets are possible."""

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
    """One linear layer's codes and scales."""
    bits = matrix_bits(inventory, spec, linear, format_name)
    if format_name == SOURCE:
        return bits
    format = FORMATS[format_name]
    return bits + SCALAR_BITS * (format.weights.global_scale + format.has_input_scale)


def layout_extras(inventory: Inventory, spec: QuantSpec, integers_only: bool = False) -> int:
    """The most that either layout adds to a plan's codes and scales. A budget reserves it."""

    def extra(linear: Linear, format: Format) -> int:
        if not format.weights.is_integer:
            # ModelOpt's mxfp4 has an input scale.
            return SCALAR_BITS * (not format.has_input_scale and not integers_only)
        # compressed-tensors records each int4 shape. ModelOpt scales some layers' inputs.
        return _input_scale_bits(linear, format) or SHAPE_BITS

    plan = spec.plan()
    return sum(extra(inventory.linears[name], FORMATS[plan[name]]) for name in plan)


def modelopt_extra_bits(inventory: Inventory, plan: Mapping[str, str]) -> float:
    """What ModelOpt's layout adds to the mean: a scale for each input of an unfused int4 layer."""
    quantized = (name for name in plan if plan[name] != SOURCE)
    extra = sum(_input_scale_bits(inventory.linears[n], FORMATS[plan[n]]) for n in quantized)
    return extra / counted_weights(inventory)


def _input_scale_bits(linear: Linear, format: Format) -> int:
    return HALF_PRECISION_BITS * linear.columns * needs_pre_quant_scale(linear.name, format)


def matrix_bits(inventory: Inventory, spec: QuantSpec, linear: Linear, format_name: str) -> int:
    """Codes and block scales."""
    weights = linear.rows * linear.columns
    if format_name == SOURCE:
        return weights * inventory.dtype.itemsize * 8
    quantizer = spec.scheme(format_name).weights
    scales = math.prod(quantizer.scale_grid(linear.rows, linear.columns))
    return weights * quantizer.element.bits + scales * SCALE_BITS[quantizer.scale_type]


def counted_linears(inventory: Inventory) -> list[Linear]:
    """Routers don't count towards the mean. Excluded layers do, in the source's dtype."""
    return [linear for linear in inventory.linears.values() if linear.kept is None]


def counted_weights(inventory: Inventory) -> int:
    return sum(linear.rows * linear.columns for linear in counted_linears(inventory))


def total_bits(inventory: Inventory, spec: QuantSpec, plan: Mapping[str, str]) -> int:
    return sum(
        stored_bits(inventory, spec, linear, plan.get(linear.name, SOURCE))
        for linear in counted_linears(inventory)
    )


def plan_bits(inventory: Inventory, spec: QuantSpec, plan: Mapping[str, str]) -> float:
    """Mean bits a weight."""
    return total_bits(inventory, spec, plan) / counted_weights(inventory)


def bit_range(inventory: Inventory, spec: QuantSpec) -> tuple[float, float]:
    """Mean bits with no group widened, and with all of them.

    A tensor's scalars are left out here, so that 4.5 bits can be asked of nvfp4. int4's extras
    are whole vectors, and count.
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
    """Refuse what no model could give, naming the usual range.

    Exclusions, and engines that widen to the source's dtype, raise the maximum. So a budget above
    the usual one is left to the model's own range.
    """
    format = FORMATS[format_name]
    if bits is not None and not format.weights.bits <= bits <= WIDEST_SOURCE_BITS:
        high = HALF_PRECISION_BITS if format.wider == SOURCE else FORMATS[format.wider].weights.bits
        _refuse_outside(bits, format.weights.bits, high, format_name)


def refuse_budget_out_of_range(inventory: Inventory, spec: QuantSpec, bits: float | None) -> None:
    """The same for one model, whose exclusions, group size and engines move the range."""
    low, high = bit_range(inventory, spec)
    pins = ", with the layers that --layer pins" if spec.pinned else ""
    _refuse_outside(bits, low, high, f"{spec.format} on this model{pins}")


def _refuse_outside(bits: float | None, low: float, high: float, subject: str) -> None:
    if bits is None or low <= bits <= high:
        return
    # Rounded inwards, so that both ends can be asked for as they are printed.
    low, high = math.ceil(low * 1000) / 1000, math.floor(high * 1000) / 1000
    raise Refusal(
        f"--bits {bits:.12g} is impossible for {subject}: with its scales it takes a minimum of "
        f"{low:g} bits a weight, and a maximum of {high:g}.",
        f"Choose a budget from {low:g} to {high:g}, or leave --bits out for a uniform plan.",
    )
