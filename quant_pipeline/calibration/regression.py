"""Moving a linear's weights, before rounding, to undo the errors that reach it.

Its inputs carry the errors of every quantized linear before it, and of its own activation
rounding. A ridge regression onto the original's output removes the part that is predictable. A
linear that writes to the residual stream also removes what it can of the stream's drift.
Fitting to the original's output from quantized inputs follows GPTAQ and QEP (both 2025).
"""

from collections.abc import Callable

import torch
from torch import Tensor

from quant_pipeline.calibration.gptq import accumulate_hessian, damped, symmetric
from quant_pipeline.calibration.methods import Method
from quant_pipeline.calibration.observed import ObservedLayer
from quant_pipeline.calibration.observer import token_weights
from quant_pipeline.formats import Format
from quant_pipeline.formats.hadamard import rotate
from quant_pipeline.formats.rounding import round_inputs, static_input_scale
from quant_pipeline.models.arithmetic import linear
from quant_pipeline.models.inventory import Linear

# For a batch's number: the residual stream's drift before a linear, and the original's after it.
Drift = Callable[[int], tuple[Tensor, Tensor]]


def regress(
    observed: ObservedLayer,
    leader: Linear,
    linears: list[Linear],
    inputs: list[Tensor],
    drift: Drift | None,
    format: Format,
    method: Method,
) -> tuple[Tensor, Tensor, Tensor]:
    """The unrounded weights that best give the original's output, their Hessian and input peak."""
    weight, device, rotation = observed.weight(linears), observed.original.device, observed.rotation
    amax = torch.stack([rotate(x.to(device), rotation).abs().amax() for x in inputs]).max()
    scale = static_input_scale(amax, format.calibrated_inputs)
    # Errors are small corrections, so their products can afford bfloat16. The Hessian can't.
    coarse = weight.bfloat16()
    # Take errors to the output first if it is the narrower side, or the drift is measured there.
    at_output = len(weight) < weight.shape[1] or drift is not None
    upper = weight.new_zeros(leader.columns, leader.columns)
    halves = [torch.zeros_like(weight if at_output else upper) for _ in range(2)]
    for index, (x, wanted) in enumerate(
        zip(inputs, observed.observer.batches[leader.name], strict=True)
    ):
        wanted = wanted.to(device, torch.float32)
        weights = token_weights(wanted, leader.name == observed.wiring.attention_input)
        wanted = rotate(observed.fold_input(leader, wanted.flatten(0, -2)), rotation)
        got = round_inputs(rotate(x.to(device), rotation), format.inputs, scale)
        error = linear((wanted - got).bfloat16(), coarse) if at_output else wanted - got
        if drift is not None:
            strayed, residual = drift(index)
            error, weights = error + strayed, torch.minimum(weights, token_weights(residual))
        if method.weigh_tokens:
            got, error = got * weights, error * weights
        accumulate_hessian(upper, got)
        parts = (tensor.bfloat16().tensor_split(2) for tensor in (error, got))
        for half, errors, rows in zip(halves, *parts, strict=True):
            half += linear(errors.T, rows.T)

    hessian = symmetric(upper)
    scarcity = leader.columns / observed.inputs(leader).tokens
    first, second = (half if at_output else linear(weight, half.T) for half in halves)
    step = _trusted_step(first, second, hessian, method.ridge * scarcity)
    return weight + step, damped(hessian, method.damping * scarcity), amax


def _trusted_step(first: Tensor, second: Tensor, hessian: Tensor, ridge: float) -> Tensor:
    """The ridge solution, shortened to what each half of the text confirms of the other.

    Most of the error is noise, and a full step would write that noise into the weights.
    """
    lower, failed = torch.linalg.cholesky_ex(damped(hessian, ridge))
    if failed:  # The weights stay as they are, and GPTQ reports the Hessian.
        return torch.zeros_like(first)
    inverse = torch.cholesky_inverse(lower)
    from_first = linear(first, inverse)
    step = from_first + linear(second, inverse)
    confirmed = 4 * (from_first * second).sum()
    cost = (linear(step, hessian) * step).sum()
    return step * (confirmed / cost).nan_to_num(0.0).clamp(0, 1.5)
