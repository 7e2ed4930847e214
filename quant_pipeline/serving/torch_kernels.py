"""The torch code that stands in for GPU kernels in the CPU plugins of both vLLM and SGLang.

This module runs in an engine's environment. It needs only torch, and shares no arithmetic with
the rest of the project, so that it can catch the mistakes of our writers and our reader.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Rounding = Callable[[Tensor], Tensor]
FP8, FP8_HIGHEST = torch.float8_e4m3fn, 448
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}
# Activation quantization amplifies small numerical differences. With it turned off, a single
# misread layer stands out from the noise.
rounds_inputs: Any = True


class NotEmulatedError(Exception):
    """A plugin doesn't emulate a feature, which implies nothing about the checkpoint."""


def multiply(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, rounding: Rounding | None = None
) -> Tensor:
    """Multiply in float32, as GPUs accumulate. It is ten times faster on CPUs without bfloat16."""
    rows = x.reshape(-1, x.shape[-1])
    if rounding and rounds_inputs:
        rows = rounding(rows.contiguous()).to(x.dtype)
    bias = None if bias is None else bias.float()
    product = functional.linear(rows.float(), weight.float(), bias)
    return product.to(x.dtype).view(*x.shape[:-1], len(weight))


def scaled(codes: Tensor, scales: Tensor, block: Sequence[int] | None = None) -> Tensor:
    """Apply per-tensor, per-row or per-block scales to codes. The last blocks may be partial."""
    if block is None:
        return codes.float() * scales.float().reshape(-1, 1)
    spread = scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return codes.float() * spread[: codes.shape[0], : codes.shape[1]]


def to_fp8(x: Tensor, scale: Tensor | float) -> Tensor:
    return (x.float() / scale).clamp(-FP8_HIGHEST, FP8_HIGHEST).to(FP8)


def activate(x: Tensor, name: str, is_gated: bool, limit: float | None = None) -> Tensor:
    """Apply an expert's activation function. If it is gated, the gate's channels come first."""
    if not (function := ACTIVATIONS.get(name)):
        raise NotEmulatedError(f"experts with the activation {name}")
    if not is_gated:
        return function(x)
    gate, up = x.chunk(2, -1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return function(gate) * up


def gpt_oss_swiglu(gate: Tensor, up: Tensor, alpha: float, limit: float) -> Tensor:
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * (alpha * gate).sigmoid() * (up + 1)


def mix_experts(
    x: Tensor, chosen: Tensor, weights: Tensor | None, run: Callable[[Tensor, int], Tensor]
) -> Tensor:
    """Run each expert on its tokens, and sum in float32.

    `chosen` and the router's `weights` are [token, top-k slot]. A negative choice is no expert.
    """
    total = torch.zeros(x.shape, dtype=torch.float32)
    for expert in chosen[chosen >= 0].unique().tolist():
        rows, slots = (chosen == expert).nonzero(as_tuple=True)
        output = run(x[rows], expert).float()
        total.index_add_(
            0, rows, output if weights is None else output * weights[rows, slots, None]
        )
    return total


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    softcap: float = 0,
    window: int = 0,
    slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Compute one sequence's causal attention, on tensors of shape [token, head, channel].

    The queries are those of the sequence's last tokens. `window` counts the query's own token,
    `slopes` are ALiBi's, and a head's sink is a score that has no value.
    """
    (queries, heads, _), length = query.shape, len(keys)
    keys, values = (
        x.float().transpose(0, 1).repeat_interleave(heads // x.shape[1], 0) for x in (keys, values)
    )
    scores = query.transpose(0, 1).float() @ keys.mT * scale
    behind = torch.arange(length - queries, length)[:, None] - torch.arange(length)
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    if slopes is not None:
        scores = scores - slopes[:, None, None] * behind
    hidden = (behind < 0) | (behind >= (window if window > 0 else length))
    scores = scores.masked_fill(hidden, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, queries, 1)], -1)
    return (scores.softmax(-1)[..., :length] @ values).transpose(0, 1)


def spans(requests: Tensor, starts: Tensor) -> Iterator[tuple[int, int, int]]:
    """Yield each request with the start and end of its tokens in the batch."""
    return zip(requests.tolist(), starts.tolist(), starts.tolist()[1:], strict=False)


def delta_gates(A_log: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's log decay, and its write strength (beta), for the gated delta rule."""
    decay = -A_log.float().exp() * functional.softplus(a.float() + dt_bias.float())
    return decay, b.float().sigmoid()


def delta_rule(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, *where: Tensor) -> Any:
    """Run the gated delta rule one token at a time, and update the states in place.

    q, k and v are [1, token, head, channel]. A state is [head, key channel, value channel].
    """

    def unit(x: Tensor) -> Tensor:
        x = x[0].float().repeat_interleave(v.shape[2] // x.shape[2], dim=1)
        return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()

    states, slots, starts = where
    q, k, output = unit(q) * q.shape[-1] ** -0.5, unit(k), torch.empty_like(v[0])
    for slot, start, end in spans(slots, starts):
        state = states[slot].float()
        for t in range(start, end):
            state = state * decay[t].exp()[:, None, None]
            change = (v[0, t] - (state * k[t, :, :, None]).sum(1)) * beta[t, :, None]
            state = state + k[t, :, :, None] * change[:, None]
            output[t] = (state * q[t, :, :, None]).sum(1)
        states[slot] = state
    return output


def mamba_step(state: Tensor, x: Tensor, dt: Tensor, A: Tensor, *projections: Any) -> Tensor:
    """Advance a state [head, channel, size] in place. B and C are [group of heads, size]."""
    B, C, D, z = projections
    B, C = (
        matrix.float().repeat_interleave(len(x) // len(matrix), 0)[:, None] for matrix in (B, C)
    )
    state.mul_((dt[..., None] * A).exp()).add_((dt * x)[..., None] * B)
    output = (state * C).sum(-1) + (0 if D is None else D.reshape(len(x), -1).float() * x)
    return output if z is None else output * functional.silu(z.float())
