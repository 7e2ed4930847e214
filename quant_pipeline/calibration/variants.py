"""Build the original, RTN and calibrated variants of a layer from a single read of the source."""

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
    """Yield each variant of the layer with its name.

    The original and the RTN baseline come first, if they are in `names`. The calibrated layer
    follows once for each activation quantization in `plans`. A variant is valid only until the next
    is yielded, and the weights of `layer` are overwritten.
    """
    if ORIGINAL in names:
        yield ORIGINAL, layer
    if NEAREST in names:
        with layer.with_overlay(rtn_baseline(layer, codes, input_peaks)) as baseline:
            yield NEAREST, baseline
    weights = Overlay(codes.overlay(rotation, layer.device).tensors)
    fitted = layer.with_overlay(weights, in_place=True)
    with fitted:
        for name, inputs_of in plans.items():
            activations = replace(codes.overlay(rotation, layer.device, inputs_of), tensors={})
            with fitted.with_overlay(activations) as planned:
                yield name, planned


def rtn_baseline(layer: Layer, codes: LayerCodes, input_peaks: Mapping[str, float]) -> Overlay:
    """Return the RTN baseline that calibration is compared with, in the formats of `codes`."""
    formats = {name: weight.format for name, weight in codes.weights.items()}
    linears = [linear for linear in layer.linears if linear.name in formats]
    # Engines keep one input scale for all of a layer's experts.
    amax: dict[str, float] = defaultdict(float)
    for linear in linears:
        amax[linear.role] = max(amax[linear.role], input_peaks.get(linear.name, 0))
    scales = {
        linear.name: static_input_scale(
            torch.tensor(amax[linear.role]), formats[linear.name].calibrated_inputs
        )
        for linear in linears
    }
    return replace(rtn_overlay(layer, formats, scales), cache_scales=codes.cache_scales)
