"""The small Triton kernels that SGLang's model classes call on any device."""

from typing import Any

import torch
from torch import Tensor

from quant_pipeline.serving.sglang_cpu.linears import replace
from quant_pipeline.serving.torch_kernels import NotEmulatedError

SPLITS = "kernels.ops.attention.triton_gdn_fused_proj"
ELEMENTWISE = "kernels.ops.elementwise.elementwise"


def fused_qkvzba_split_reshape_cat(qkvz: Tensor, ba: Tensor, *sizes: int) -> tuple[Tensor, ...]:
    """Split Qwen3-Next's projections, whose channels are grouped by key head."""
    key_heads, value_heads, key_size, value_size = sizes
    values = value_heads // key_heads * value_size
    *qkv, z = qkvz.unflatten(1, (key_heads, -1)).split([key_size, key_size, values, values], -1)
    b, a = (half.flatten(1) for half in ba.unflatten(1, (key_heads, -1)).chunk(2, -1))
    return torch.cat([x.flatten(1) for x in qkv], 1), z.reshape(len(z), value_heads, -1), b, a


def fused_qkvzba_split_reshape_cat_contiguous(qkvz: Tensor, ba: Tensor, *sizes: int) -> Any:
    """Split Qwen3.5's projections, whose parts follow one another."""
    _, value_heads, _, value_size = sizes
    qkv, z = qkvz.tensor_split([-value_heads * value_size], 1)
    return qkv, z.reshape(len(z), value_heads, -1), *ba.chunk(2, 1)


def fused_sigmoid_mul(x: Tensor, gate: Tensor, inplace: bool = False) -> Tensor:
    gated = (x.float() * gate.reshape(x.shape).float().sigmoid()).to(x.dtype)
    return x.copy_(gated) if inplace else gated


def fused_gate_sigmoid_mul_add(x: Tensor, weight: Tensor, shared: Tensor, routed: Tensor) -> None:
    """Gate a shared expert's output, and add it to that of the routed experts."""
    gate = (x.float() @ weight.float().reshape(-1, 1)).sigmoid()
    routed.copy_(routed.float() + gate * shared.float())


def rms_norm_gated(x: Tensor, gate: Tensor, *args: Any, eps: float, **options: Any) -> Tensor:
    weight, bias, activation = args
    if bias is not None or options["residual"] is not None:
        raise NotEmulatedError("a gated norm with a bias or a residual")
    normed = torch.nn.functional.rms_norm(x.float(), x.shape[-1:], weight.float(), eps)
    gate = gate.float().reshape(x.shape)
    return (normed * gate.sigmoid() * (1 if activation == "sigmoid" else gate)).to(x.dtype)


def softcap_inplace_logits(logits: Tensor, cap: float) -> Tensor:
    return logits.div_(cap).tanh_().mul_(cap)


for module, kernel in (
    (SPLITS, fused_qkvzba_split_reshape_cat),
    (SPLITS, fused_qkvzba_split_reshape_cat_contiguous),
    (ELEMENTWISE, fused_sigmoid_mul),
    (ELEMENTWISE, fused_gate_sigmoid_mul_add),
    ("kernels.ops.attention.fla.fused_norm_gate", rms_norm_gated),
    ("kernels.ops.activation.softcap", softcap_inplace_logits),
):
    replace(f"{module}.{kernel.__name__}", kernel)
