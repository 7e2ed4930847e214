"""Kernels for routed experts. vLLM's own emulations all need Triton, so the loop is replaced.

vLLM still routes the tokens, fuses the gate and up projections, and prepares every scale.
"""

import sys
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.experts.int4_emulation_moe import (
    Int4EmulationTritonExperts,
)
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle import (
    fp8,
    int_wna16,
    mxfp4,
    mxfp8,
    nvfp4,
    unquantized,
    w4a8,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_mxfp4 as mxfp4_method,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a8_fp8 as w4a8_method,
)
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils import (
    mxfp4_utils,
    mxfp8_utils,
    nvfp4_emulation_utils,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape

from quant_pipeline.serving import torch_kernels
from quant_pipeline.serving.torch_kernels import Rounding
from quant_pipeline.serving.vllm_cpu import arithmetic


def activate(x: Tensor, activation: Any, limit: float | None) -> Tensor:
    """Apply the activation function, as `apply_moe_activation` in fused_moe/activation.py does."""
    if activation.value == "swigluoai":  # gpt-oss interleaves gate and up channels.
        return torch_kernels.gpt_oss_swiglu(x[:, ::2], x[:, 1::2], alpha=1.702, limit=7)
    name = activation.value.removesuffix("_no_mul")
    return torch_kernels.activate(x, name, activation.is_gated, limit)


class Experts(TritonExperts):
    """Runs unquantized experts. Subclasses dequantize weights and quantize activations.

    `which` is 1 for the fused gate and up projections, and 2 for the down projection.
    """

    expects_unquantized_inputs = True

    @staticmethod
    def is_supported_config(*_: Any, **__: Any) -> tuple[bool, None]:
        return True, None

    def decode(self, weight: Tensor, expert: int, which: int) -> Tensor:
        return weight

    def rounding(self, which: int) -> Rounding | None:
        return None

    def setting(self, name: str, which: int) -> Any:
        return getattr(self.quant_config, name.format(which))

    def multiply(self, x: Tensor, weights: Tensor, expert: int, which: int) -> Tensor:
        weight = self.decode(weights[expert], expert, which).to(x.dtype)
        if not weight.isfinite().all():
            raise ValueError(f"Expert {expert} is not finite, or not initialized from checkpoint")
        biases = self.setting("w{}_bias", which)
        bias = None if biases is None else biases[expert]
        return torch_kernels.multiply(x, weight, bias, self.rounding(which))

    def apply(self, output: Tensor, hidden_states: Tensor, **kwargs: Any) -> None:
        def run(x: Tensor, expert: int) -> Tensor:
            x = self.multiply(x, kwargs["w1"], expert, 1)
            x = activate(x, kwargs["activation"], self.activation_config.clamp_limit)
            return self.multiply(x, kwargs["w2"], expert, 2)

        weights = None if kwargs["apply_router_weight_on_input"] else kwargs["topk_weights"]
        output.copy_(torch_kernels.mix_experts(hidden_states, kwargs["topk_ids"], weights, run))


class Fp8Experts(Experts):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        config = self.quant_config
        group = GroupShape.PER_TOKEN if config.per_act_token_quant else GroupShape.PER_TENSOR
        if config.block_shape:
            group = GroupShape(1, config.block_shape[1])
        self.quantizer = QuantFP8(config.a1_scale is not None, group, use_ue8m0=False)

    def decode(self, weight: Tensor, expert: int, which: int) -> Tensor:
        scales = self.setting("w{}_scale", which)[expert]
        return torch_kernels.scaled(weight, scales, self.quant_config.block_shape)

    def rounding(self, which: int) -> Rounding:
        return arithmetic.fp8_rounding(self.quantizer, self.setting("a{}_scale", which))


class Nvfp4WeightOnlyExperts(Experts):
    def decode(self, weight: Tensor, expert: int, which: int) -> Tensor:
        scales = (self.setting(name, which)[expert] for name in ("w{}_scale", "g{}_alphas"))
        return nvfp4_emulation_utils.dequantize_to_dtype(
            weight, *scales, torch.float32, swizzle=False
        )


class Nvfp4Experts(Nvfp4WeightOnlyExperts):
    def rounding(self, which: int) -> Rounding:
        return arithmetic.nvfp4_rounding(self.setting("a{}_gscale", which))


class Mxfp8Experts(Experts):
    def decode(self, weight: Tensor, expert: int, which: int) -> Tensor:
        if weight.element_size() > 1:  # ModelOpt's method has dequantized it already.
            return weight
        return mxfp8_utils.dequant_mxfp8_to_bf16(weight, self.setting("w{}_scale", which)[expert])

    def rounding(self, which: int) -> Rounding:
        return arithmetic.round_mxfp8


class Mxfp4WeightOnlyExperts(Experts):
    def decode(self, weight: Tensor, expert: int, which: int) -> Tensor:
        scales = self.setting("w{}_scale", which)[expert]
        return mxfp4_utils.dequantize_mxfp4_e8m0(weight, scales, torch.float32)


class Mxfp4Experts(Mxfp4WeightOnlyExperts):
    def rounding(self, which: int) -> Rounding:
        return arithmetic.round_mxfp4


class W4A8Experts(Experts):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.quantizer = arithmetic.by_token()

    def moe_problem_size(self, x: Tensor, w1: Tensor, w2: Tensor, chosen: Tensor) -> Any:
        return len(w1), len(x), w1.shape[1], x.shape[-1], chosen.shape[1]

    def decode(self, weight: Tensor, expert: int, which: int) -> Tensor:
        scales = arithmetic.w4a8_scales(self.setting("w{}_scale", which)[expert], self.quantizer)
        return arithmetic.decode_integers(weight, scales)

    def rounding(self, which: int) -> Rounding:
        return arithmetic.fp8_rounding(self.quantizer)


def choose_nvfp4(*_: Any, activation_key: Any, **__: Any) -> tuple[Any, type[Experts]]:
    if activation_key is None:
        return nvfp4.NvFp4MoeBackend.MARLIN, Nvfp4WeightOnlyExperts
    return nvfp4.NvFp4MoeBackend.EMULATION, Nvfp4Experts


def keep_for_w4a8(backend: Any, layer: Any, group_size: int, **tensors: Tensor) -> tuple[Any, ...]:
    """Return the weights and scales unchanged, then placeholders for what CUTLASS derives."""
    return (*tensors.values(), torch.ones(1), torch.ones(1), None, None)


def keep_for_marlin(layer: Any, is_act_and_mul: bool, **tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensors.values())


def allow_ungated(config: Any, check: Any = FusedMoEConfig.__post_init__) -> None:
    """Run vLLM's config check, but allow ungated experts, such as Nemotron's, on a CPU."""
    try:
        check(config)
    except NotImplementedError as error:
        if "is_act_and_mul" not in str(error):
            raise


FusedMoEConfig.__post_init__ = allow_ungated
# vLLM dequantizes int4 experts itself while loading, and accepts only classes that it knows.
for name in ("apply", "multiply", "decode", "rounding", "setting"):
    setattr(Int4EmulationTritonExperts, name, getattr(Experts, name))
# compressed-tensors' mxfp4 method uses no selector. Force the branch that doesn't repack weights.
mxfp4_method.MarlinExperts = Mxfp4Experts
mxfp4_method.B12X_BACKENDS = (mxfp4_method.Mxfp4MoeBackend.MARLIN,)
nvfp4.prepare_nvfp4_moe_layer_for_marlin = keep_for_marlin
w4a8_method.convert_to_w4a8_moe_kernel_format = keep_for_w4a8
w4a8_method.make_w4a8_moe_kernel = lambda moe_quant_config, moe_config, **_: w4a8.make_moe_kernel(
    moe_quant_config, moe_config, W4A8Experts, None
)

# Expert kernels have no registry, and their selectors are imported by name. So each is replaced
# where it is defined, for later importers, and in every module that has it already.
SELECTORS = {
    "unquantized": lambda *_, **__: (unquantized.UnquantizedMoeBackend.TRITON, Experts),
    "fp8": lambda *_, **__: (fp8.Fp8MoeBackend.TRITON, Fp8Experts),
    "mxfp8": lambda *_, **__: (mxfp8.Fp8MoeBackend.EMULATION, Mxfp8Experts),
    "wna16": lambda *_, **__: (int_wna16.WNA16MoEBackend.EMULATION, Int4EmulationTritonExperts),
    "w4a8": lambda *_, **__: (w4a8.W4A8MoeBackend.CUTLASS, W4A8Experts),
    "nvfp4": choose_nvfp4,
    # This backend leaves gpt-oss's weights, scales and biases as they were loaded.
    "mxfp4": lambda *_, **__: (mxfp4.Mxfp4MoeBackend.EMULATION, Mxfp4WeightOnlyExperts),
}
for name, module in list(sys.modules.items()):
    for kind, selector in SELECTORS.items():
        if name.startswith("vllm.model_executor") and f"select_{kind}_moe_backend" in vars(module):
            setattr(module, f"select_{kind}_moe_backend", selector)
