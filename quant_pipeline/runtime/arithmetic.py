"""Compute matrix products by the fastest method that the device supports."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from quant_pipeline.devices.determinism import ATOMIC_SUMS, deterministic

PRODUCTS = {
    *(F.linear, F.scaled_dot_product_attention, F.conv1d, F.conv2d, F.conv3d),
    *(torch.matmul, Tensor.matmul, torch.bmm, torch._grouped_mm),
}
# Below this many multiplications, setting oneDNN up costs more than it saves.
LARGE_PRODUCT = 1 << 24


@cache
def _cpu_multiplies_bfloat16() -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return False
    # oneDNN also reports support where it would only emulate bfloat16 with AVX-512.
    return torch.cpu._is_avx512_bf16_supported() or not torch.cpu._is_avx512_supported()


def is_emulated(x: Any) -> bool:
    """Whether the tensor's device only emulates its dtype, which makes products very slow."""
    if not isinstance(x, Tensor) or x.device.type != "cpu":
        return False
    return x.dtype == torch.float16 or (
        x.dtype == torch.bfloat16 and not _cpu_multiplies_bfloat16()
    )


def call_natively(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `func`, computing a product in float32 if its own dtype is emulated."""
    if func in ATOMIC_SUMS and args:
        with deterministic(args[0].device):
            return func(*args, **kwargs)
    if func not in PRODUCTS or not args or not is_emulated(args[0]):
        return func(*args, **kwargs)

    def widen(value: Any) -> Any:
        return value.float() if is_emulated(value) else value

    wide = func(*map(widen, args), **{key: widen(value) for key, value in kwargs.items()})
    return wide.to(args[0].dtype)


class NativeArithmetic(TorchFunctionMode):
    """Computes half-precision products in float32 on CPUs that lack half-precision arithmetic."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call_natively(func, *args, **(kwargs or {}))


def wide_product(a: Tensor, b: Tensor) -> Tensor:
    """Compute a @ b.mT in float32. Tensor cores multiply bfloat16 exactly and sum in float32."""
    if a.is_cpu or a.dtype == torch.float32:
        return linear(a.float(), b.float())
    return (torch.mm if a.ndim == 2 else torch.bmm)(a, b.mT, out_dtype=torch.float32)


def linear(a: Tensor, b: Tensor) -> Tensor:
    """Compute a @ b.mT. On AMD CPUs, oneDNN is twice as fast in float32 as torch's default, MKL."""
    if is_emulated(a):
        return linear(a.float(), b.float()).to(a.dtype)
    single = b.numel() == b.shape[-2] * b.shape[-1]
    large = a.numel() * b.shape[-2] >= LARGE_PRODUCT
    if a.is_cpu and a.dtype == torch.float32 and single and large and torch._C._has_mkldnn:
        matrix = b.reshape(b.shape[-2:]).contiguous()
        return torch.ops.mkldnn._linear_pointwise(a.contiguous(), matrix, None, "none", [], "")
    return a @ b.mT
