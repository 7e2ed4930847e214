"""One layer as each model that is measured has it, from a single reading of the source."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import torch

from quant_pipeline.calibration.codes import InputsOf, LayerCodes
from quant_pipeline.formats.rounding import static_input_scale
from quant_pipeline.runtime.layer import Layer, Overlay
from quant_pipeline.runtime.rtn import rtn_overlay

ORIGINAL, NEAREST = "original", "nearest"


def variants(
    layer: Layer,
    codes: LayerCodes,
    input_peaks: Mapping[str, float],
    rotation: int | None,
    names: Collection[str],
    plans: Mapping[str, InputsOf],
) -> Iterator[tuple[str, Layer]]:
    """The original and nearest rounding, if in `names`, then the codes with each way of rounding
    inputs in `plans`. Each variant is good until the next, and `layer` is used up."""
    if ORIGINAL in names:
        yield ORIGINAL, layer
    if NEAREST in names:
        with layer.with_overlay(rounded_to_nearest(layer, codes, input_peaks)) as nearest:
            yield NEAREST, nearest
    weights = Overlay(codes.overlay(rotation, layer.device).tensors)
    fitted = layer.with_overlay(weights, in_place=True)
    with fitted:
        for name, inputs_of in plans.items():
            rounding = replace(codes.overlay(rotation, layer.device, inputs_of), tensors={})
            with fitted.with_overlay(rounding) as planned:
                yield name, planned


def rounded_to_nearest(
    layer: Layer, codes: LayerCodes, input_peaks: Mapping[str, float]
) -> Overlay:
    """The codes' formats under plain nearest rounding: the floor that the codes are held to."""
    formats = {name: weight.format for name, weight in codes.weights.items()}
    linears = [linear for linear in layer.linears if linear.name in formats]
    # Engines keep one input scale for all of a layer's experts.
    amax: dict[str, float] = defaultdict(float)
    for linear in linears:
        amax[linear.role] = max(amax[linear.role], input_peaks.get(linear.name, 0))
    scales = {
        one.name: static_input_scale(
            torch.tensor(amax[one.role]), formats[one.name].calibrated_inputs
        )
        for one in linears
    }
    return replace(rtn_overlay(layer, formats, scales), cache_scales=codes.cache_scales)
