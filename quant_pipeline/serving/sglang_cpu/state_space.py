"""Recurrent layers, computed one token at a time: the gated delta rule and Mamba-2.

Arguments keep the names that SGLang passes them by. Its pools hold the states.
"""

from typing import Any

import torch
from sglang.srt.layers.attention.linear.gdn_backend import GDNAttnBackend
from sglang.srt.layers.attention.mamba import mamba
from torch import Tensor
from torch.nn.functional import conv1d, softplus

from quant_pipeline.serving.torch_kernels import (
    ACTIVATIONS,
    delta_gates,
    delta_rule,
    mamba_step,
    spans,
)


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, *where: Tensor
) -> Tensor:
    """Convolve x [token, channel] causally. A state is [channel, the last tokens]."""
    (states, slots, starts), output = where, torch.empty_like(x)
    kernel, bias = weight.float()[:, None], None if bias is None else bias.float()
    for slot, start, end in spans(slots, starts):
        joined = torch.cat([states[slot].float(), x[start:end].T.float()], 1)
        states[slot] = joined[:, end - start :]
        convolved = conv1d(joined, kernel, bias, groups=len(kernel)).T
        output[start:end] = ACTIVATIONS["silu"](convolved) if activation else convolved
    return output


def gated_delta_net(backend: Any, layer: Any, forward_batch: Any, **inputs: Tensor) -> Tensor:
    cache, batch = backend.state_layer_cache(layer.layer_id), backend.forward_metadata
    slots, starts = batch.mamba_cache_indices, batch.query_start_loc
    if not forward_batch.forward_mode.is_decode():
        fresh = slots[forward_batch.extend_prefix_lens == 0]
        cache.conv[0][fresh] = cache.temporal[fresh] = 0
    convolution = layer.conv_weights, layer.bias, layer.activation
    mixed = convolve(inputs["mixed_qkv"], *convolution, cache.conv[0], slots, starts)
    parts = mixed[None].split([layer.q_dim, layer.k_dim, layer.v_dim], -1)
    sizes = layer.head_q_dim, layer.head_k_dim, layer.head_v_dim
    q, k, v = (part.unflatten(-1, (-1, size)) for part, size in zip(parts, sizes, strict=True))
    gates = delta_gates(layer.A_log, inputs["a"], inputs["b"], layer.dt_bias)
    return delta_rule(q, k, v, *gates, cache.temporal.mT, slots, starts)[None]


def causal_conv1d_fn(x: Tensor, weight: Tensor, bias: Tensor | None, **given: Any) -> Tensor:
    states, slots = given["conv_states"], given["cache_indices"]
    if (continued := given["has_initial_state"]) is None:
        continued = torch.zeros(len(slots), dtype=torch.bool)
    states[slots[~continued]] = 0
    return convolve(
        x.T, weight, bias, given["activation"], states, slots, given["query_start_loc"]
    ).T


def causal_conv1d_update(x: Tensor, states: Tensor, *args: Any, conv_state_indices: Tensor) -> Any:
    weight, bias, activation = args
    starts = torch.arange(len(x) + 1)
    return convolve(x, weight, bias, activation, states, conv_state_indices, starts)


def mamba_chunk_scan_combined(x: Tensor, dt: Tensor, A: Tensor, *args: Tensor, **given: Any) -> Any:
    (B, C), starts = args, given["cu_seqlens"]
    dt = softplus(dt[0].float() + given["dt_bias"].float())
    states = torch.zeros(len(starts) - 1, *x.shape[2:], B.shape[-1])
    if given["initial_states"] is not None:
        states.copy_(given["initial_states"])
    for row, start, end in spans(torch.arange(len(states)), starts):
        for t in range(start, end):
            step = x[0, t], dt[t, :, None], A[:, None, None], B[0, t], C[0, t], given["D"], None
            given["out"][0, t] = mamba_step(states[row], *step)
    return None, states.to(given["state_dtype"]), None


def selective_state_update(states: Tensor, x: Tensor, dt: Tensor, *args: Any, **given: Any) -> None:
    (A, B, C, D), dt = args, softplus(dt.float() + given["dt_bias"].float())
    for t, slot in enumerate(given["state_batch_indices"].tolist()):
        state = states[slot].to(torch.float32, copy=True)
        given["out"][t] = mamba_step(state, x[t], dt[t], A, B[t], C[t], D, None)
        states[slot] = state


GDNAttnBackend.forward_extend = GDNAttnBackend.forward_decode = gated_delta_net
mamba.causal_conv1d_fn = mamba.causal_conv1d_fn_triton = causal_conv1d_fn
mamba.causal_conv1d_update = mamba.causal_conv1d_update_triton = causal_conv1d_update
mamba.mamba_chunk_scan_combined = mamba_chunk_scan_combined
mamba.selective_state_update = selective_state_update
