"""Quantize a layer with plain RTN, the baseline that every checkpoint is compared with."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby

import torch
from torch import Tensor

from quant_pipeline.formats.rounding import fake_quantize, global_scale, input_transform
from quant_pipeline.formats.scheme import Quantizer, Scheme
from quant_pipeline.models.inventory import Linear
from quant_pipeline.runtime.layer import Head, Layer, Overlay
from quant_pipeline.runtime.lazy import LazyTensors, Stackable


def rtn_overlay(
    layer: Layer, schemes: Mapping[str, Scheme], input_scales: Mapping[str, Tensor | None]
) -> Overlay:
    """Build an RTN overlay, with no folds, rotation or error compensation.

    Linear layers that have no entry in `schemes` stay unquantized.
    """
    rounded, inputs, fused_with = {}, {}, dict[str, tuple[Linear, ...]]()

    @cache
    def shared_scale(linears: tuple[Linear, ...]) -> Tensor | None:
        weights = (layer.tensor(linear.weight) for linear in linears)
        quantizer = schemes[linears[0].name].weights
        return global_scales(linears, [*weights], quantizer)[0] if quantizer.global_scale else None

    def round_linear(linear: Linear) -> Tensor:
        weight, scale = layer.tensor(linear.weight).float(), shared_scale(fused_with[linear.name])
        return round_matrix(weight, schemes[linear.name].weights, scale)

    def round_experts(linears: list[Linear]) -> Tensor:
        groups = [tuple(group) for _, group in groupby(linears, lambda linear: linear.fused)]
        if any(len(group) < len(fused_with[group[0].name]) for group in groups):
            return torch.stack([*map(round_linear, linears)])
        quantizer, weights, scale = schemes[linears[0].name].weights, layer.stacked(groups), None
        if quantizer.global_scale:
            scale = global_scale(weights.abs().amax((1, 2), keepdim=True), quantizer)
            scale = scale.repeat_interleave(len(groups[0]), 0)
        return round_matrix(
            weights.float().view(len(linears), linears[0].rows, -1), quantizer, scale
        )

    chosen = sorted(
        (linear for linear in layer.linears if linear.name in schemes), key=lambda x: x.fused
    )
    for (_, scheme), group in groupby(chosen, lambda linear: (linear.fused, schemes[linear.name])):
        linears = tuple(group)
        for linear in linears:
            fused_with[linear.name] = linears
            kind = scheme, linear.rows, linear.columns, len(linears)
            rounded[linear.weight] = Stackable(round_linear, round_experts, linear, kind)
            inputs[linear.name] = input_transform(scheme.inputs, input_scales.get(linear.name))
    return Overlay(LazyTensors(rounded), inputs)


def rtn_head(weight: Tensor, scheme: Scheme, input_scale: Tensor | None = None) -> Head:
    whole, quantizer = weight.float(), scheme.weights
    scale = global_scale(whole.abs().amax(), quantizer) if quantizer.global_scale else None
    rounded = round_matrix(whole, quantizer, scale).to(weight.dtype)
    return Head(rounded, input_transform(scheme.inputs, input_scale))


def round_matrix(weight: Tensor, quantizer: Quantizer, scale: Tensor | None) -> Tensor:
    # The rows of another tool's matrix may end in a partial block.
    down, across = quantizer.block[0], math.gcd(quantizer.block[1] or 0, weight.shape[-1])
    return fake_quantize(weight, replace(quantizer, block=(down, across)), scale)


def global_scales(
    linears: Sequence[Linear], weights: Sequence[Tensor], quantizer: Quantizer
) -> list[Tensor]:
    """Return a [..., 1, 1] global scale for each weight, if the quantizer uses one.

    Projections that are fused share a scale.
    """
    if not quantizer.global_scale:
        return []
    amax: dict[str, Tensor] = {}
    for linear, weight in zip(linears, weights, strict=True):
        weight_amax = weight.abs().amax((-2, -1), keepdim=True)
        amax[linear.fused] = torch.maximum(amax.get(linear.fused, weight_amax), weight_amax)
    return [global_scale(amax[linear.fused], quantizer) for linear in linears]
