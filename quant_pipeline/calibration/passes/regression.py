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
        leader: Linear,
        weight: Tensor,
        writes: bool,
        format: Format,
        method: Method,
        peak: Tensor,
    ) -> None:
        """Start a regression for `weight`, which reads the same input as `leader`.

        `writes` says whether its output is added to the residual stream. `peak` is the input's amax
        in the original model. Measuring it in the quantized model would take another pass, and
        would rarely matter, because input scales are powers of two.
        """
        self.observed, self.leader, self.format, self.method = observed, leader, format, method
        self.weight, self.tokens = weight, 0
        self.scale = static_input_scale(peak, format.calibrated_inputs)
        self.amax = self.weight.new_zeros(())
        # Project errors to the output side first if it is narrower, or if drift must be added
        # there.
        at_output = len(self.weight) < leader.columns or writes
        # Errors are small corrections, so bfloat16 is precise enough.
        self.to_output = self.weight.bfloat16() if at_output else None
        self.upper = self.weight.new_zeros(leader.columns, leader.columns)
        self.halves = [torch.zeros_like(self.weight if at_output else self.upper) for _ in range(2)]

    def add(self, x_ref: Tensor, x_quant: Tensor, weights: Tensor, drift: Tensor | None) -> None:
        """Accumulate one batch of inputs from the original and the quantized model.

        `weights` has each token's weight. `drift` is what the output would have to add to restore
        the original's residual stream.
        """
        x_quant = rotate(x_quant.flatten(0, -2), self.observed.rotation)
        self.tokens += len(x_quant)
        torch.maximum(self.amax, x_quant.abs().amax(), out=self.amax)
        x_quant = round_inputs(x_quant, self.format.inputs, self.scale)
        error = self.observed.fold_input(self.leader, x_ref.flatten(0, -2).float()) - x_quant
        if self.to_output is not None:
            error = linear(error.bfloat16(), self.to_output)
        if drift is not None:
            error = error + drift.flatten(0, -2)
        x_quant, error = (
            weighted(x, weights if self.method.weigh_tokens else None) for x in (x_quant, error)
        )
        accumulate_hessian(self.upper, x_quant)
        parts = (tensor.bfloat16().tensor_split(2) for tensor in (error, x_quant))
        for half, errors, rows in zip(self.halves, *parts, strict=True):
            half += linear(errors.T, rows.T)

    def join(self) -> None:
        """Sum the statistics of all ranks."""
        for tensor in (self.upper, *self.halves):
            ranks().sum_(tensor)
        tokens, peaks = zip(*ranks().gather((self.tokens, self.amax)), strict=True)
        self.tokens, self.amax = sum(tokens), torch.stack(peaks).max()

    def solve(self) -> tuple[Tensor, Tensor]:
        """Return the weights that best match the original's output, and their damped Hessian."""
        hessian, weight, halves = symmetric_(self.upper), self.weight, self.halves
        scarcity, rows = self.leader.columns / max(1, self.tokens), ranks().share(len(weight))
        first, second = (
            linear(weight[rows], half.T) if self.to_output is None else half[rows]
            for half in halves
        )
        step = _trusted_step(first, second, hessian, self.method.ridge * scarcity)
        weight += ranks().join([step], 0, len(weight))
        return weight, damped(hessian, self.method.damping * scarcity)


def _trusted_step(first: Tensor, second: Tensor, hessian: Tensor, ridge: float) -> Tensor:
    """Return the ridge update, shrunk according to how well the two halves of the data agree.

    Most of the error is noise, and a full step would fit the weights to that noise.
    """
    inverse, failed = torch.linalg.cholesky_ex(damped(hessian, ridge))
    if failed:  # All ranks fail alike. Skip the update, and let GPTQ report the Hessian.
        return torch.zeros_like(first)
    inverse = torch.cholesky_inverse(inverse)
    step = linear(first, inverse)
    confirmed = 4 * (step * second).sum()
    step += linear(second, inverse)
    confirmed, cost = ranks().sum_(torch.stack([confirmed, (linear(step, hessian) * step).sum()]))
    return step.mul_((confirmed / cost).nan_to_num(0.0).clamp(0, 1.5))
