"""Recurrent layers, computed one token at a time: the gated delta rule and Mamba-2.

Arguments keep the names that vLLM passes them by. Convolutions are vLLM's own torch code.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d

from quant_pipeline.serving.torch_kernels import delta_gates, delta_rule, mamba_step, spans
from quant_pipeline.serving.vllm_cpu.batch import replaces


def convolve(
    x: Tensor, states: Tensor, weight: Tensor, bias: Tensor, activation: str, slots: Tensor, *_: Any
) -> Tensor:
    state = states[slots := slots.flatten()]
    output = causal_conv1d.causal_conv1d_update_torch(x[..., None], state, weight, bias, activation)
    states[slots] = state
    return output[..., 0]


causal_conv1d.causal_conv1d_update_cpu_vec = convolve


@replaces
def fused_gdn_gating_cpu(A_log: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor) -> Any:
    return delta_gates(A_log, a, b, dt_bias)


@replaces
def chunk_gated_delta_rule_cpu(query: Tensor, key: Tensor, value: Tensor, **kwargs: Any) -> Any:
    where = kwargs["initial_state"], kwargs["initial_state_indices"], kwargs["cu_seqlens"]
    return delta_rule(query, key, value, kwargs["g"], kwargs["beta"], *where)[None], None


@replaces
def fused_sigmoid_gating_delta_rule_update_cpu(
    q: Tensor, k: Tensor, v: Tensor, **kwargs: Any
) -> Tensor:
    gates = fused_gdn_gating_cpu(kwargs["A_log"], kwargs["a"], kwargs["b"], kwargs["dt_bias"])
    where = kwargs["initial_state_source"], kwargs["initial_state_indices"], kwargs["cu_seqlens"]
    return delta_rule(q, k, v, *gates, *where)[:, None]


@replaces
def mamba_chunk_scan_fwd_cpu(output: Tensor, states: Tensor, x: Tensor, *args: Any) -> None:
    dt, A, B, C, D, z, starts = args
    for row, start, end in spans(torch.arange(len(states)), starts):
        for t in range(start, end):
            projections = B[t], C[t], D, None if z is None else z[t]
            output[t] = mamba_step(
                states[row], x[t], dt[t, :, None], A[:, None, None], *projections
            )


@replaces
def selective_state_update_cpu(states: Tensor, x: Tensor, dt: Tensor, *args: Any) -> None:
    A, B, C, D, z, dt_bias, dt_softplus, slots, targets, _, output, *_ = args
    dt = dt.float() + (0 if dt_bias is None else dt_bias.float())
    dt = softplus(dt) if dt_softplus else dt
    for t, slot in enumerate(slots.flatten().tolist()):
        state = states[slot].to(torch.float32, copy=True)
        output[t] = mamba_step(state, x[t], dt[t], A, B[t], C[t], D, None if z is None else z[t])
        states[slot if targets is None else targets.flatten()[t]] = state
