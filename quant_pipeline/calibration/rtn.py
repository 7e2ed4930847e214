"""A plan under plain nearest rounding, the floor that its calibrated codes are held to."""

from collections import defaultdict
from dataclasses import replace

import torch

from quant_pipeline.calibration.codes import Codes
from quant_pipeline.formats.rounding import static_input_scale
from quant_pipeline.models.layer import Overlay, Overlays
from quant_pipeline.models.rtn import nearest_head, nearest_overlay
from quant_pipeline.models.streaming import StreamedModel


def nearest_overlays(model: StreamedModel, codes: Codes) -> Overlays:
    formats = codes.recipe.schemes(codes.plan)

    def overlay(index: int) -> Overlay:
        layer, seen = model.layer(index), codes.facts(index).get("input_peak", {})
        linears = [linear for linear in layer.linears if linear.name in formats]
        # Engines keep one input scale for all of a layer's experts.
        amax: dict[str, float] = defaultdict(float)
        for linear in linears:
            amax[linear.role] = max(amax[linear.role], seen.get(linear.name, 0))
        scales = {
            one.name: static_input_scale(
                torch.tensor(amax[one.role]), formats[one.name].calibrated_inputs
            )
            for one in linears
        }
        rounded, own = nearest_overlay(layer, formats, scales), codes.layer(index)
        head = None
        if own.head:
            weight = model.weight(model.inventory.head)
            head = nearest_head(weight, own.head.format, own.head.input_scale)
        return replace(rounded, cache_scales=own.cache_scales, head=head)

    return overlay
