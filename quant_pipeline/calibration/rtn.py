"""Plain nearest rounding, the floor that a calibrated model is held to."""

from collections import defaultdict
from collections.abc import Callable

import torch

from quant_pipeline.calibration.codes import Codes, LayerCodes
from quant_pipeline.calibration.fitting import fit
from quant_pipeline.calibration.methods import RTN
from quant_pipeline.formats import SOURCE, get_format
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.models.inventory import Linear
from quant_pipeline.models.layer import Overlay
from quant_pipeline.models.streaming import StreamedModel


def nearest_overlays(model: StreamedModel, codes: Codes) -> Callable[[int], Overlay]:
    """The same plan with ranges alone: no folds, rotation or compensation."""

    def overlay(index: int) -> Overlay:
        layer, peaks = model.layer(index), codes.facts(index)["input_peak"]
        fused: dict[str, list[Linear]] = defaultdict(list)
        role_peaks: dict[str, float] = defaultdict(float)
        for linear in layer.linears:
            if codes.plan.get(linear.name, SOURCE) != SOURCE:
                fused[linear.fused].append(linear)
                role_peaks[linear.role] = max(role_peaks[linear.role], peaks[linear.name])
        weights: dict[str, QuantizedWeight] = {}
        for linears in fused.values():
            format = get_format(codes.plan[linears[0].name], codes.recipe.int4_group)
            weight = torch.cat([layer.tensor(linear.weight) for linear in linears]).float()
            peak = torch.tensor(role_peaks[linears[0].role])
            weights |= fit([linears], weight[None], None, peak, format, RTN)
        overlay = LayerCodes(weights).overlay(None)
        return Overlay(overlay.tensors, overlay.inputs, codes.layer(index).cache_scales)

    return overlay
