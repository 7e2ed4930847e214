"""Fitting a layer's linears in order, each to the inputs that it will really be given."""

from torch import Tensor

from quant_pipeline.calibration.codes import LayerCodes
from quant_pipeline.calibration.fitting import fit
from quant_pipeline.calibration.independent import split_by_format
from quant_pipeline.calibration.methods import Methods
from quant_pipeline.calibration.observed import ObservedLayer
from quant_pipeline.calibration.partial_forward import Key, PartialForward, nothing, products
from quant_pipeline.calibration.regression import Regression
from quant_pipeline.formats import Format
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.models.copies import to_device
from quant_pipeline.models.inventory import Linear
from quant_pipeline.models.layer import Batch, HiddenStates, Layer
from quant_pipeline.models.memory import has_room


def fit_sequentially(
    observed: ObservedLayer,
    layer: Layer,
    originals: list[PartialForward],
    quantized: HiddenStates,
    formats: dict[str, Format],
    methods: Methods,
    probe: Batch,
    reserve: int,
) -> dict[str, QuantizedWeight]:
    """Fit the linears in `formats`, and advance `quantized`.

    `layer` is folded, and its other linears are done. `reserve` is what the solver will need.
    """
    groups = [group for group in observed.groups if split_by_format(group, formats)]
    trial = PartialForward(probe, products)
    trial.values(layer, [("input", group[0].name) for group in groups[-1:]])
    size = trial.nbytes * quantized.token_count // probe.tokens.numel()
    remembers = products if has_room(size + reserve, layer.device) else nothing
    forwards = [PartialForward(batch, remembers) for batch in quantized.batches]

    def fit_matrix(
        leader: Linear, linears: list[Linear], format: Format
    ) -> dict[str, QuantizedWeight]:
        writers = observed.wiring.writers
        writes = len(linears) == 1 and linears[0].name in writers
        written = writers[: writers.index(linears[0].name) + 1] if writes else []
        regression = Regression(observed, leader, linears, writes, format, methods(format))
        for index, _ in enumerate(quantized):
            original, ours = originals[index], forwards[index]
            regression.add(
                *_input_and_residuals(original, observed.original, leader, written, writes),
                *_input_and_residuals(ours, layer, leader, written[:-1], writes),
            )
        weight, hessian, amax = regression.solve()
        del regression
        return fit([linears], weight[None], hessian[None], amax, format, methods(format))

    fitted: dict[str, QuantizedWeight] = {}
    for group in groups:
        for format, linears in split_by_format(group, formats).items():
            fitted |= (weights := fit_matrix(group[0], linears, format))
            layer = layer.with_overlay(LayerCodes(weights).overlay(observed.rotation, layer.device))
    for index, _ in enumerate(quantized):
        quantized.overwrite(index, forwards[index].finish(layer))
    return fitted


def _input_and_residuals(
    forward: PartialForward, layer: Layer, leader: Linear, writers: list[str], residuals: bool
) -> tuple[Tensor, list[Tensor]]:
    """A linear's input, and the float32 residual stream at first and after each writer."""
    keys: list[Key] = [("input", leader.name)]
    x, *written = forward.values(layer, keys + [("output", name) for name in writers])
    if not residuals:
        return x, []
    streams = [to_device(forward.batch.hidden, layer.device).float()]
    for y in written:
        streams.append(streams[-1] + y)
    return x, streams
