"""Linear kernels, which dequantize the tensors from vLLM's loader once, after loading."""

from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.linear.scaled_mm.BlockScaledMMLinearKernel import FP8BlockParams
from vllm.model_executor.layers import utils, vocab_parallel_embedding
from vllm.model_executor.layers.fusion import fused_act_quant
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils import (
    mxfp4_utils,
    mxfp8_utils,
    nvfp4_emulation_utils,
    quant_utils,
)
from vllm.platforms import PlatformEnum

from quant_pipeline.serving.torch_kernels import (
    FP8,
    NotEmulatedError,
    Rounding,
    multiply,
    scaled,
    to_fp8,
)
from quant_pipeline.serving.vllm_cpu import arithmetic


class Decoded:
    """The interface of a vLLM kernel. Subclasses dequantize weights and quantize activations."""

    config: Any

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, None]:
        return True, None

    @classmethod
    def executed_activation_key(cls, asked: Any) -> Any:
        return asked

    def decode(self, layer: Any) -> Tensor:
        raise NotImplementedError

    def rounding(self, layer: Any) -> Rounding | None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        layer.decoded = self.decode(layer).to(layer.params_dtype), self.rounding(layer)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight, rounding = layer.decoded
        return multiply(x, weight, bias, rounding)


class Fp8WeightOnly(Decoded, kernels.LinearKernel):
    def __init__(self, config: Any, layer_param_names: Any = None) -> None:
        self.config = config

    def decode(self, layer: Any) -> Tensor:
        block = self.config.weight_quant_key.scale.group_shape
        if min(block) > 1:
            return scaled(layer.weight, FP8BlockParams.from_layer(layer).block_scale, block)
        return scaled(layer.weight.T, layer.weight_scale)


class Fp8(Fp8WeightOnly):
    def rounding(self, layer: Any) -> Rounding:
        scale = self.config.activation_quant_key.scale
        quantizer = QuantFP8(scale.static, scale.group_shape, use_ue8m0=False)
        return arithmetic.fp8_rounding(quantizer, layer.input_scale if scale.static else None)


class Nvfp4WeightOnly(Decoded, kernels.EmulationNvFp4LinearKernel):
    def decode(self, layer: Any) -> Tensor:
        scales = layer.weight_scale, layer.weight_global_scale
        return nvfp4_emulation_utils.dequantize_to_dtype(
            layer.weight.view(torch.uint8), *scales, torch.float32, swizzle=False
        )


class Nvfp4(Nvfp4WeightOnly):
    def rounding(self, layer: Any) -> Rounding:
        return arithmetic.nvfp4_rounding(layer.input_global_scale_inv)


class Mx(Decoded):
    def rounding(self, layer: Any) -> Rounding | None:
        known = {
            None: None,
            quant_utils.kMxfp4Dynamic: arithmetic.round_mxfp4,
            quant_utils.kMxfp8Dynamic: arithmetic.round_mxfp8,
        }
        if (key := self.config.activation_quant_key) not in known:
            raise NotEmulatedError(f"MX weights with {key} inputs")
        return known[key]


class Mxfp8(Mx, kernels.EmulationMxfp8LinearKernel):
    def decode(self, layer: Any) -> Tensor:
        return mxfp8_utils.dequant_mxfp8_to_bf16(layer.weight, layer.weight_scale)


class Mxfp4(Mx, kernels.EmulationMxfp4LinearKernel):
    def decode(self, layer: Any) -> Tensor:
        return mxfp4_utils.dequantize_mxfp4_e8m0(layer.weight, layer.weight_scale, torch.float32)


class Integers(Decoded, kernels.MPLinearKernel):
    @classmethod
    def get_min_capability(cls) -> int:
        return -1

    def decode(self, layer: Any) -> Tensor:
        packed, scales, zeros = self._get_weight_params(layer)
        if self.config.act_type is torch.int8:
            raise NotEmulatedError("integer weights with integer inputs")
        if self.w_q_name == "qweight":  # GPTQ's layout, to which vLLM also converts AWQ's.
            packed, scales = packed.data.T, scales.data.T
        if self.config.act_type is FP8:
            scales = arithmetic.w4a8_scales(scales.data, arithmetic.by_token())
        zeros = zeros.data if self.config.zero_points else None
        return arithmetic.decode_integers(packed.data, scales.data, self.config.weight_type, zeros)

    def rounding(self, layer: Any) -> Rounding | None:
        rounds = self.config.act_type is FP8
        return arithmetic.fp8_rounding(arithmetic.by_token()) if rounds else None


class Missing(Decoded):
    def __init__(self, *_: Any, **__: Any) -> None:
        raise NotEmulatedError("linear layers with int8 or mxfp6 weights")

    @classmethod
    def _supports_quant_scheme(cls, *_: Any) -> bool:
        return True


def unquantized(layer: Any, remove_weight: bool) -> None:
    layer.cpu_linear = multiply


def hadamard_transform(x: Tensor, inplace: bool = False) -> Tensor:
    """Multiply the last axis by the normalized Sylvester Hadamard matrix."""
    matrix = torch.ones(1, 1)
    while len(matrix) < x.shape[-1]:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (x.float() @ (matrix / len(matrix) ** 0.5)).to(x.dtype)


for module in (utils, vocab_parallel_embedding):
    module.dispatch_cpu_unquantized_gemm = unquantized
_custom_ops.hadacore_transform = hadamard_transform
# The loader uses this to requantize a fused layer's members to one shared scale.
_custom_ops.scaled_fp8_quant = lambda x, scale, **_: (to_fp8(x, scale), scale)
fused_act_quant._FUSED_ACT_QUANT.clear()
# vLLM accepts W4A8 only on an H100, so skip its hardware check.
CompressedTensorsConfig._is_fp8_w4a8_sm90 = staticmethod(CompressedTensorsConfig._is_fp8_w4a8)
# Weight-only NVFP4 names its kernel directly, without using the tables below.
kernels.MarlinNvFp4LinearKernel = Nvfp4WeightOnly
for table, kernel in (
    (kernels._POSSIBLE_FP8_KERNELS, Fp8),
    (kernels._POSSIBLE_FP8_BLOCK_KERNELS, Fp8),
    (kernels._POSSIBLE_WFP8A16_KERNELS, Fp8WeightOnly),
    (kernels._POSSIBLE_NVFP4_KERNELS, Nvfp4),
    (kernels._POSSIBLE_MXFP8_KERNELS, Mxfp8),
    (kernels._POSSIBLE_MXFP4_KERNELS, Mxfp4),
    (kernels._POSSIBLE_KERNELS, Integers),
    (kernels._POSSIBLE_INT8_KERNELS, Missing),
    (kernels._POSSIBLE_MXFP6_KERNELS, Missing),
):
    table[PlatformEnum.CPU] = [kernel]
