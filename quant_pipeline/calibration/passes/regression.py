"""Adjust a linear layer's weights before quantization, to cancel the errors in its inputs.

Its inputs carry the errors of every earlier quantized layer, and of its own activation
quantization. A ridge regression onto the original's output removes the predictable part. A linear
layer that writes to the residual stream also corrects as much as it can of the stream's drift from
the original. Fitting to the original's output from quantized inputs follows GPTAQ and QEP (both
2025).
"""

import torch
from torch import Tensor

from quant_pipeline.calibration.methods import Method
from quant_pipeline.calibration.passes.observed import ObservedLayer
from quant_pipeline.calibration.passes.observer import weighted
from quant_pipeline.calibration.solvers import cholesky
from quant_pipeline.calibration.solvers.gptq import accumulate_hessian, damped, symmetric_
from quant_pipeline.formats import Format
from quant_pipeline.formats.hadamard import rotate
from quant_pipeline.formats.rounding import round_inputs, static_input_scale
from quant_pipeline.models.inventory import Linear
from quant_pipeline.runtime.arithmetic import linear
from quant_pipeline.runtime.ranks import ranks


class Regression:
    def __init__(
        self,
        observed: ObservedLayer,
        leaders: list[Linear],
        weight: Tensor,
        writes: bool,
        format: Format,
        method: Method,
        peak: Tensor,
    ) -> None:
        """Start a regression for `weight`, which reads the same input as its one leader.

        For a group of experts there is a leader for each, and tensors have a leading axis.

        `writes` says whether its output is added to the residual stream. `peak` is the input's amax
        in the original model. Measuring it in the quantized model would take another pass, and
        would rarely matter, because input scales are powers of two.
        """
        self.rotation, self.format, self.method = observed.rotation, format, method
        self.fold, self.columns = observed.input_map(leaders), leaders[0].columns
        self.weight, self.tokens = weight, 0
        self.scale = static_input_scale(peak, format.calibrated_inputs)
        self.amax = self.weight.new_zeros(())
        # Project errors to the output side first if it is narrower, or if drift must be added
        # there.
        at_output = weight.shape[-2] < self.columns or writes
        # Errors are small corrections, so bfloat16 is precise enough.
        self.to_output = self.weight.bfloat16() if at_output else None
        self.upper = self.weight.new_zeros(*weight.shape[:-2], self.columns, self.columns)
        self.halves = [torch.zeros_like(self.weight if at_output else self.upper) for _ in range(2)]

    def add(self, x_ref: Tensor, x_quant: Tensor, weights: Tensor, drift: Tensor | None) -> None:
        """Accumulate one batch of inputs from the original and the quantized model.

        `weights` has each token's weight. `drift` is what the output would have to add to restore
        the original's residual stream.
        """
        x_quant = rotate(self._as_rows(x_quant), self.rotation)
        self.tokens += len(x_quant)
        torch.maximum(self.amax, x_quant.abs().amax(), out=self.amax)
        x_quant = round_inputs(x_quant, self.format.inputs, self.scale)
        error = self.fold(self._as_rows(x_ref).float()) - x_quant
        if self.to_output is not None:
            error = linear(error.bfloat16(), self.to_output)
        if drift is not None:
            error = error + self._as_rows(drift)
        column = weights.view(-1, 1) if self.method.weigh_tokens else None
        x_quant, error = (self._as_rows(weighted(x, column)) for x in (x_quant, error))
        accumulate_hessian(self.upper, x_quant)
        parts = (tensor.bfloat16().tensor_split(2, -2) for tensor in (error, x_quant))
        for half, errors, rows in zip(self.halves, *parts, strict=True):
            half += linear(errors.mT, rows.mT)

    def _as_rows(self, x: Tensor) -> Tensor:
        return x.reshape(*self.weight.shape[:-2], -1, x.shape[-1])

    def join(self) -> None:
        """Sum the statistics of all ranks."""
        for tensor in (self.upper, *self.halves):
            ranks().sum_(tensor)
        tokens, peaks = zip(*ranks().gather((self.tokens, self.amax)), strict=True)
        self.tokens, self.amax = sum(tokens), torch.stack(peaks).max()

    def solve(self, tokens: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the weights that best match the original's output, and their damped Hessian.

        For a group of experts, `tokens` has the number of each one's rows that weren't padding.
        """
        hessian, weight, halves = symmetric_(self.upper), self.weight, self.halves
        scarcity = self.columns / (max(1, self.tokens) if tokens is None else tokens.clamp(min=1))
        rows = ranks().share(len(weight))
        first, second = (
            linear(weight[rows], half.mT) if self.to_output is None else half[rows]
            for half in halves
        )
        step = _trusted_step(first, second, hessian, self.method.ridge * scarcity)
        weight += ranks().join([step], 0, len(weight))
        return weight, damped(hessian, self.method.damping * scarcity)


def _trusted_step(first: Tensor, second: Tensor, hessian: Tensor, ridge: float | Tensor) -> Tensor:
    """Return the ridge update, shrunk according to how well the two halves of the data agree.

    Most of the error is noise, and a full step would fit the weights to that noise.
    """

    def total(x: Tensor) -> Tensor:
        return x.sum() if x.ndim == 2 else x.sum((1, 2))

    inverse, failed = cholesky.inverse(damped(hessian, ridge))
    step = linear(first, inverse)
    confirmed = 4 * total(step * second)
    step += linear(second, inverse)
    confirmed, cost = ranks().sum_(torch.stack([confirmed, total(linear(step, hessian) * step)]))
    step.mul_((confirmed / cost).nan_to_num(0.0).clamp(0, 1.5)[..., None, None])
    # All ranks fail alike. Skip the update, and let GPTQ report the Hessian.
    return step.masked_fill_(failed.bool()[..., None, None], 0)
