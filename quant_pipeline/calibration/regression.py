"""Moving a linear's weights, before rounding, to undo the errors that reach it.

Its inputs carry the errors of every quantized linear before it, and of its own activation
rounding. A ridge regression onto the original's output removes the part that is predictable. A
linear that writes to the residual stream also removes what it can of the stream's drift.
Fitting to the original's output from quantized inputs follows GPTAQ and QEP (both 2025).
"""

import torch
from torch import Tensor

from quant_pipeline.calibration.gptq import accumulate_hessian, damped, symmetric_
from quant_pipeline.calibration.methods import Method
from quant_pipeline.calibration.observed import ObservedLayer
from quant_pipeline.calibration.observer import token_weights, weighted
from quant_pipeline.formats import Format
from quant_pipeline.formats.hadamard import rotate
from quant_pipeline.formats.rounding import round_inputs, static_input_scale
from quant_pipeline.models.arithmetic import linear
from quant_pipeline.models.inventory import Linear
from quant_pipeline.models.ranks import ranks


class Regression:
    def __init__(
        self,
        observed: ObservedLayer,
        leader: Linear,
        linears: list[Linear],
        writes: bool,
        format: Format,
        method: Method,
    ) -> None:
        """For linears that read the input of `leader`. One that `writes` adds to the stream."""
        self.observed, self.leader, self.format, self.method = observed, leader, format, method
        self.weight = observed.weight(linears)
        # Waiting for the real peak would take a second pass, and scales are powers of two.
        self.scale = static_input_scale(observed.input_amax(leader), format.calibrated_inputs)
        self.amax = self.weight.new_zeros(())
        # Take errors to the output first if it is the narrower side, or the drift is there.
        at_output = len(self.weight) < leader.columns or writes
        # Errors are small corrections, so they can afford bfloat16.
        self.to_output = self.weight.bfloat16() if at_output else None
        self.upper = self.weight.new_zeros(leader.columns, leader.columns)
        self.halves = [torch.zeros_like(self.weight if at_output else self.upper) for _ in range(2)]

    def add(
        self, wanted: Tensor, residuals: list[Tensor], got: Tensor, strayed: list[Tensor]
    ) -> None:
        """One batch's input and residual stream in the original, and then in the quantized model.

        The original's `residuals` end after this linear, and the `strayed` ones before it.
        """
        observed = self.observed
        weights = token_weights(wanted, self.leader.name == observed.wiring.attention_input)
        got = rotate(got.flatten(0, -2), observed.rotation)
        torch.maximum(self.amax, got.abs().amax(), out=self.amax)
        got = round_inputs(got, self.format.inputs, self.scale)
        error = observed.fold_input(self.leader, wanted.flatten(0, -2).float()) - got
        if self.to_output is not None:
            error = linear(error.bfloat16(), self.to_output)
        if residuals:
            error = error + (residuals[-2] - strayed[-1]).flatten(0, -2)
            weights = torch.minimum(weights, token_weights(residuals[-1]))
        got, error = (
            weighted(x, weights if self.method.weigh_tokens else None) for x in (got, error)
        )
        accumulate_hessian(self.upper, got)
        parts = (tensor.bfloat16().tensor_split(2) for tensor in (error, got))
        for half, errors, rows in zip(self.halves, *parts, strict=True):
            half += linear(errors.T, rows.T)

    def solve(self) -> tuple[Tensor, Tensor, Tensor]:
        """The weights that best give the original's output, their Hessian and input peak."""
        hessian, weight = symmetric_(ranks().sum_(self.upper)), self.weight
        scarcity = self.leader.columns / self.observed.inputs[self.leader.name].tokens
        rows, halves = ranks().share(len(weight)), [*map(ranks().sum_, self.halves)]
        first, second = (
            linear(weight[rows], half.T) if self.to_output is None else half[rows]
            for half in halves
        )
        step = _trusted_step(first, second, hessian, self.method.ridge * scarcity)
        weight += ranks().join([step], 0, len(weight))
        amax = torch.stack(ranks().gather(self.amax)).max()
        return weight, damped(hessian, self.method.damping * scarcity), amax


def _trusted_step(first: Tensor, second: Tensor, hessian: Tensor, ridge: float) -> Tensor:
    """The ridge solution, shortened to what each half of the text confirms of the other.

    Most of the error is noise, and a full step would write that noise into the weights.
    """
    inverse, failed = torch.linalg.cholesky_ex(damped(hessian, ridge))
    if failed:  # The weights stay as they are, and GPTQ reports the Hessian.
        return torch.zeros_like(first)
    inverse = torch.cholesky_inverse(inverse)
    step = linear(first, inverse)
    confirmed = 4 * (step * second).sum()
    step += linear(second, inverse)
    confirmed, cost = ranks().sum_(torch.stack([confirmed, (linear(step, hessian) * step).sum()]))
    return step.mul_((confirmed / cost).nan_to_num(0.0).clamp(0, 1.5))
