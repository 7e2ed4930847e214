"""Moving a linear's weights, before rounding, to undo the errors that reach it.

Its inputs carry the errors of every quantized linear before it, and of its own activation
rounding. A ridge regression onto the original's output removes the part that is predictable. A
linear that writes to the residual stream also removes what it can of the stream's drift.
Fitting to the original's output from quantized inputs follows GPTAQ and QEP (both 2025).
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
        """For a matrix that reads the input of `leader`. One that `writes` adds to the stream.

        `peak` is the original's input's. Waiting for the real one would take a second pass, and
        scales are powers of two.
        """
        self.observed, self.leader, self.format, self.method = observed, leader, format, method
        self.weight, self.tokens = weight, 0
        self.scale = static_input_scale(peak, format.calibrated_inputs)
        self.amax = self.weight.new_zeros(())
        # Take errors to the output first if it is the narrower side, or the drift is there.
        at_output = len(self.weight) < leader.columns or writes
        # Errors are small corrections, so they can afford bfloat16.
        self.to_output = self.weight.bfloat16() if at_output else None
        self.upper = self.weight.new_zeros(leader.columns, leader.columns)
        self.halves = [torch.zeros_like(self.weight if at_output else self.upper) for _ in range(2)]

    def add(self, wanted: Tensor, got: Tensor, weights: Tensor, drift: Tensor | None) -> None:
        """One batch's input in the original and in the quantized model, and its tokens' weights.

        `drift` is what the output would have to add to bring the residual stream back.
        """
        got = rotate(got.flatten(0, -2), self.observed.rotation)
        self.tokens += len(got)
        torch.maximum(self.amax, got.abs().amax(), out=self.amax)
        got = round_inputs(got, self.format.inputs, self.scale)
        error = self.observed.fold_input(self.leader, wanted.flatten(0, -2).float()) - got
        if self.to_output is not None:
            error = linear(error.bfloat16(), self.to_output)
        if drift is not None:
            error = error + drift.flatten(0, -2)
        got, error = (
            weighted(x, weights if self.method.weigh_tokens else None) for x in (got, error)
        )
        accumulate_hessian(self.upper, got)
        parts = (tensor.bfloat16().tensor_split(2) for tensor in (error, got))
        for half, errors, rows in zip(self.halves, *parts, strict=True):
            half += linear(errors.T, rows.T)

    def join(self) -> None:
        """Add up what the ranks saw."""
        for tensor in (self.upper, *self.halves):
            ranks().sum_(tensor)
        tokens, peaks = zip(*ranks().gather((self.tokens, self.amax)), strict=True)
        self.tokens, self.amax = sum(tokens), torch.stack(peaks).max()

    def solve(self) -> tuple[Tensor, Tensor]:
        """The weights that best give the original's output, and their damped Hessian."""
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
    """The ridge solution, shortened to what each half of the text confirms of the other.

    Most of the error is noise, and a full step would write that noise into the weights.
    """
    inverse, failed = torch.linalg.cholesky_ex(damped(hessian, ridge))
    if failed:  # On every rank alike. The weights stay as they are, and GPTQ reports the Hessian.
        return torch.zeros_like(first)
    inverse = torch.cholesky_inverse(inverse)
    step = linear(first, inverse)
    confirmed = 4 * (step * second).sum()
    step += linear(second, inverse)
    confirmed, cost = ranks().sum_(torch.stack([confirmed, (linear(step, hessian) * step).sum()]))
    return step.mul_((confirmed / cost).nan_to_num(0.0).clamp(0, 1.5))
