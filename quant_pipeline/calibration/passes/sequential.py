"""Fit a layer's linear layers in forward order, each to its inputs in the quantized model."""

import torch

from quant_pipeline.calibration.methods import Methods
from quant_pipeline.calibration.passes.both_models import BothModels
from quant_pipeline.calibration.passes.experts import fit_experts
from quant_pipeline.calibration.passes.independent import split_by_format
from quant_pipeline.calibration.passes.observed import ObservedLayer
from quant_pipeline.calibration.passes.observer import token_weights
from quant_pipeline.calibration.passes.partial_forward import (
    ROUTING,
    Key,
    PartialForward,
    nothing,
    products,
)
from quant_pipeline.calibration.passes.regression import Regression
from quant_pipeline.calibration.solvers.fitting import fit
from quant_pipeline.calibration.solvers.two_sided import OutputFisher
from quant_pipeline.formats import Format
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.models.inventory import Linear
from quant_pipeline.runtime.experts import run_experts
from quant_pipeline.runtime.finite import refuse_overflow
from quant_pipeline.runtime.layer import Batch, HiddenStates, Layer, LayerHook
from quant_pipeline.runtime.memory import has_room


def fit_sequentially(
    observed: ObservedLayer,
    layer: Layer,
    originals: list[PartialForward],
    quantized: HiddenStates,
    formats: dict[str, Format],
    methods: Methods,
    fishers: dict[str, OutputFisher],
    probe: Batch,
    reserve: int,
) -> dict[str, QuantizedWeight]:
    """Fit the linear layers in `formats`, and advance `quantized` past this decoder layer.

    `layer` is folded, and its other linear layers are already quantized. `reserve` is the memory in
    bytes that the solver will need.
    """
    groups = [group for group in observed.groups if split_by_format(group, formats)]
    dense = [group for group in groups if group[0].expert is None]
    experts = [group for group in groups if group[0].expert is not None]
    sample = PartialForward(layer.skipping_experts(probe), products)
    sample.values(
        layer, [("input", group[0].name) for group in dense[-1:]] + ROUTING * bool(experts)
    )
    size = sample.nbytes * quantized.token_count // probe.tokens.numel()
    should_cache = products if has_room(size + reserve, layer.device) else nothing
    forwards = [PartialForward(batch, should_cache) for batch in quantized.batches]
    both = BothModels(observed, layer, originals, forwards, quantized)
    del layer  # Let its tensors be freed as soon as they are replaced.

    def fit_dense(groups: list[list[Linear]]) -> None:
        for group in groups:
            for format, linears in split_by_format(group, formats).items():
                fisher = fishers.get(linears[0].name)
                if fisher and fisher.linears != [linears]:
                    fisher = None
                both.adopt(_fit_matrix(both, group[0], linears, format, methods, fisher))

    later = observed.wiring.after_experts
    fit_dense([group for group in dense if group[0].name not in later])
    if both.layer.experts:
        if experts:
            routed = fit_experts(both, formats, methods, fishers.get(both.layer.routed.name))
        else:
            routed = both.layer.route(quantized)
        supplied = both.layer.supply(quantized, run_experts(both.layer, routed, LayerHook()))
        for forward, batch in zip(forwards, supplied.batches, strict=True):
            forward.batch = batch
        del routed
    fit_dense([group for group in dense if group[0].name in later])
    for index in both.batches():
        output = forwards[index].finish(both.layer)
        refuse_overflow(f"Once quantized, {both.layer.name}", [output.hidden])
        quantized.overwrite(index, output)
        del output  # Free it before the next batch runs.
    return both.fitted


def _fit_matrix(
    both: BothModels,
    leader: Linear,
    linears: list[Linear],
    format: Format,
    methods: Methods,
    fisher: OutputFisher | None,
) -> dict[str, QuantizedWeight]:
    observed, wiring, method = both.observed, both.observed.wiring, methods(format)
    writes = len(linears) == 1 and linears[0].name in wiring.writers
    written = wiring.writers[: wiring.writers.index(linears[0].name) + 1] if writes else None
    saliency = fisher.saliency if fisher and method.saliency else []
    peak = observed.input_amax(leader)
    regression = Regression(
        observed, [leader], observed.weight(linears), writes, format, method, peak
    )
    keys: list[Key] = [("input", leader.name)]

    def add(regression: Regression, index: int) -> None:
        x_ref, *residuals_ref = both.in_original(index, keys, written)
        x_quant, *residuals_quant = both.in_quantized(index, keys, written and written[:-1])
        weights, drift = token_weights(x_ref, leader.name == wiring.attention_input), None
        if writes:
            weights = torch.minimum(weights, token_weights(residuals_ref[-1]))
            drift = (residuals_ref[-2] - residuals_quant[-1]) / wiring.writer_gain
        if index < len(saliency):
            weights = weights * saliency[index]
        regression.add(x_ref, x_quant, weights, drift)

    for index in both.batches():
        add(regression, index)
    regression.join()
    (weight, hessian), amax = regression.solve(), regression.amax
    del regression
    fisher = fisher.after_folding(observed.output_scales) if fisher and method.two_sided else None
    return fit([linears], weight[None], hessian[None], amax, format, method, fisher)
