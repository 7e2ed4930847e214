"""Fitting each linear to the original's output, from the inputs that it will really get.

Those inputs carry the errors of every quantized linear before it, and of its own activation
rounding. A ridge regression first moves the weights to undo the part of that error which is
predictable. A linear that writes to the residual stream also undoes the stream's drift.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from quant_pipeline.calibration.codes import LayerCodes, linear_input
from quant_pipeline.calibration.fitting import fit, input_scale
from quant_pipeline.calibration.independent import split_by_format
from quant_pipeline.calibration.observed import ObservedLayer
from quant_pipeline.calibration.solver import damped
from quant_pipeline.calibration.statistics import gram, symmetric, token_weights
from quant_pipeline.calibration.tuning import Tuning
from quant_pipeline.formats import Format
from quant_pipeline.formats.hadamard import rotate
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.models.arithmetic import product
from quant_pipeline.models.inventory import Linear
from quant_pipeline.models.layer import Batch, Layer, Site, Stream, Tap, Transform
from quant_pipeline.models.memory import has_room, keep
from quant_pipeline.models.streaming import Stop


class Tape(Tap):
    """Runs one batch as far as a given linear, without repeating the products of earlier runs."""

    def __init__(self, batch: Batch, writers: list[str], device: torch.device) -> None:
        self.batch, self.writers, self.device = batch, writers, device
        self.results: dict[object, Tensor] = {}
        self.stop_at: str | None = None
        self.attentions = 0

    def input_of(self, layer: Layer, linear: Linear) -> Tensor:
        self.stop_at, self.attentions = linear.name, 0
        with suppress(Stop):
            layer.call(self.batch, self)
        return self.results.pop(Stop)

    def finish(self, layer: Layer) -> Batch:
        self.stop_at, self.attentions = None, 0
        return replace(self.batch, hidden=keep(layer.call(self.batch, self)))

    def linear(self, site: Site, x: Tensor, multiply: Transform) -> Tensor:
        name = site[0].name
        if name == self.stop_at:
            self.results[Stop] = keep(x.flatten(0, -2))
            raise Stop
        return self._once(name, lambda: multiply(x))

    def attention(self, keys: Tensor, values: Tensor, attend: Callable[[], Tensor]) -> Tensor:
        self.attentions += 1
        return self._once(self.attentions, attend)

    def _once(self, key: object, compute: Callable[[], Tensor]) -> Tensor:
        if key not in self.results:
            result = compute()
            # Computing it again is quicker than reading it back from disk.
            if key not in self.writers and not has_room(result.nbytes, result.device):
                return result
            self.results[key] = keep(result)
        return self.results[key].to(self.device, copy=True)


def fit_sequentially(
    observed: ObservedLayer,
    layer: Layer,
    original: Stream,
    quantized: Stream,
    formats: dict[str, Format],
    tuning: Tuning,
) -> tuple[dict[str, QuantizedWeight], Stream]:
    """Fit the linears in `formats`, in order. `layer` is folded, and its experts are done."""
    writers = observed.wiring.writers
    tapes = [Tape(batch, writers, layer.device) for batch in quantized]
    fitted: dict[str, QuantizedWeight] = {}

    def drift(index: int, writer: str) -> tuple[Tensor, Tensor]:
        """How far the residual stream has strayed by this writer, and the original's after it."""
        want = original.batches[index].hidden.to(layer.device, torch.float32)
        have = quantized.batches[index].hidden.to(layer.device, torch.float32)
        written = {
            name: ys[index].to(layer.device) for name, ys in observed.observer.written.items()
        }
        for earlier in writers[: writers.index(writer)]:
            want = want + written[earlier]
            have = have + tapes[index].results[earlier].to(layer.device)
        return (want - have).flatten(0, -2), want + written[writer]

    for group in observed.groups():
        if not (split := split_by_format(group, formats)):
            continue
        inputs = [tape.input_of(layer, group[0]) for tape in tapes]
        for format, linears in split.items():
            writes = len(linears) == 1 and linears[0].name in writers and tuning.cancel_drift
            weight, hessian, peak = _regress(
                observed, group[0], linears, inputs, drift if writes else None, format, tuning
            )
            weights = fit([linears], weight[None], hessian[None], peak, format, tuning)
            layer = layer.with_overlay(LayerCodes(weights).overlay(observed.rotation))
            fitted |= weights
    return fitted, Stream([tape.finish(layer) for tape in tapes])


def _regress(
    observed: ObservedLayer,
    leader: Linear,
    linears: list[Linear],
    inputs: list[Tensor],
    drift: Callable[[int, str], tuple[Tensor, Tensor]] | None,
    format: Format,
    tuning: Tuning,
) -> tuple[Tensor, Tensor, Tensor]:
    """The unrounded weights that best give the original's output, their Hessian and input peak."""
    weight, device, rotation = observed.weight(linears), observed.original.device, observed.rotation
    peak = torch.stack([rotate(x.to(device), rotation).abs().amax() for x in inputs]).max()
    scale = input_scale(peak, format)
    # Errors are small corrections, so their products can afford bfloat16. The Hessian can't.
    coarse = weight.bfloat16()
    narrow = len(weight) < weight.shape[1] or drift is not None
    upper = weight.new_zeros(leader.columns, leader.columns)
    cross = torch.zeros_like(weight if narrow else upper)
    for index, (x, wanted) in enumerate(
        zip(inputs, observed.observer.batches[leader.name], strict=True)
    ):
        wanted = wanted.to(device, torch.float32)
        weights = token_weights(wanted, leader.name == observed.wiring.attention_input)
        wanted = wanted.flatten(0, -2)
        got = linear_input(x.to(device), format, scale, rotation)
        error = rotate(observed.fold_input(leader, wanted), rotation).sub(got).bfloat16()
        if narrow:
            error = product(error, coarse)
        if drift is not None:
            strayed, residual = drift(index, linears[0].name)
            error, weights = error + strayed, torch.minimum(weights, token_weights(residual))
        got = got * (weights if tuning.weigh_tokens else torch.ones_like(weights))
        error = error * (weights if tuning.weigh_tokens else 1)
        upper += gram(got)
        cross += product(error.bfloat16().T, got.bfloat16().T)
    hessian = symmetric(upper)
    pull = cross if narrow else product(weight, cross.T)
    factor = torch.linalg.cholesky_ex(
        damped(hessian, tuning.ridge * len(hessian) / observed.inputs(leader).tokens)
    ).L
    return (
        weight + torch.cholesky_solve(pull.T, factor).T,
        damped(hessian, tuning.damping * len(hessian) / observed.inputs(leader).tokens),
        peak,
    )
