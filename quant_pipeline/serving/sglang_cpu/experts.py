"""Kernels for routed experts, which dequantize an expert each time that it runs.

SGLang still routes the tokens and fuses the gate and up projections. Its own
`process_weights_after_loading` prepares the scales, except where that is only repacking.
"""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from sglang.srt.layers.moe.fused_moe_triton import layer as fused_moe
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization.compressed_tensors.schemes import CompressedTensorsW4A4Nvfp4MoE
from sglang.srt.models import glm4_moe
from torch import Tensor

from quant_pipeline.serving import torch_kernels
from quant_pipeline.serving.sglang_cpu import arithmetic
from quant_pipeline.serving.sglang_cpu.arithmetic import fp8_rounding
from quant_pipeline.serving.sglang_cpu.linears import Decoded
from quant_pipeline.serving.torch_kernels import NotEmulatedError, scaled

# A decoder's last arguments are the expert, and `which` of its matrices: "w13" for the fused gate
# and up projections, or "w2" for the down projection.
Decoder = Callable[[Any, Any, int, str], Decoded]
# Off CUDA, these modules' blocks apply `routed_scaling_factor`. Others leave that to the kernel.
SCALE_IN_BLOCKS = ("deepseek_v2", "glm4_moe", "glm4_moe_lite")


def _read(layer: Any, expert: int, which: str, *names: str) -> Any:
    """Return an expert's part of the first of these parameters that the layer has, or None."""
    for name in names:
        if (parameter := getattr(layer, f"{which}_{name}", None)) is not None:
            return parameter.data[expert] if parameter.ndim else parameter.data
    return None


def unquantized(method: Any, *where: Any) -> Decoded:
    return _read(*where, "weight"), None


def fp8(method: Any, *where: Any) -> Decoded:
    weight, scales = _read(*where, "weight"), _read(*where, "weight_scale", "weight_scale_inv")
    if getattr(method, "use_mxfp8", False):
        return arithmetic.decode_mx(weight, scales), arithmetic.round_mxfp8
    block = getattr(method, "weight_block_size", None)
    rounding = fp8_rounding(_read(*where, "input_scale"), block[1] if block else None)
    return scaled(weight, scales, block), rounding


def nvfp4(method: Any, layer: Any, expert: int, which: str) -> Decoded:
    """An `alpha` is the product of the weights' and the activations' global scales."""
    where = layer, expert, which
    weight, inverse_input_scale = _read(*where, "weight"), _read(*where, "input_scale_quant")
    alphas = layer.g2_alphas[expert]
    if which == "w13":  # The up projection comes first, and may have an alpha of its own.
        halves = getattr(layer, "g1_alphas_up", layer.g1_alphas)[expert], layer.g1_alphas[expert]
        alphas = torch.stack(halves).repeat_interleave(len(weight) // 2)
    scales = arithmetic.unswizzle(_read(*where, "blockscale_swizzled", "weight_scale"))
    weight = arithmetic.decode_nvfp4(weight, scales, alphas * inverse_input_scale)
    return weight, arithmetic.nvfp4_rounding(inverse_input_scale)


def nvfp4_weight_only(method: Any, *where: Any) -> Decoded:
    stored = (_read(*where, name) for name in ("weight", "weight_scale", "weight_scale_2"))
    return arithmetic.decode_nvfp4(*stored), None


def mxfp4(method: Any, *where: Any) -> Decoded:
    weight = _read(*where, "weight", "weight_packed")
    return arithmetic.decode_mx(weight, _read(*where, "weight_scale")), None


def integers(method: Any, *where: Any) -> Decoded:
    """The loader transposes these parameters."""
    if method.actorder == "group":
        raise NotEmulatedError("integer experts with a g_idx")
    packed, scales = _read(*where, "weight_packed").T, _read(*where, "weight_scale").T
    zeros = None if method.sym else _read(*where, "weight_zero_point").T
    return arithmetic.decode_integers(packed, scales, method.num_bits, zeros), None


def w4a8(method: Any, *where: Any) -> Decoded:
    """Quantize activations by token. The kernel's one scale would depend on the whole batch."""
    packed, scales = _read(*where, "weight_packed"), _read(*where, "weight_scale").bfloat16()
    return arithmetic.decode_integers(packed, scales, method.num_bits, None), fp8_rounding()


# By the name of SGLang's method, or of its scheme in compressed-tensors' layout.
DECODERS: dict[str, Decoder] = {
    "UnquantizedFusedMoEMethod": unquantized,
    "CompressedTensorsW8A8Fp8MoE": fp8,
    "ModelOptFp8MoEMethod": fp8,
    "Fp8MoEMethod": fp8,
    "CompressedTensorsW4A4Nvfp4MoE": nvfp4,
    "ModelOptNvFp4FusedMoEMethod": nvfp4,
    "CompressedTensorsW4A16Nvfp4MoE": nvfp4_weight_only,
    "CompressedTensorsW4A16Mxfp4MoE": mxfp4,
    "Mxfp4MoEMethod": mxfp4,
    "CompressedTensorsWNA16MoE": integers,
    "CompressedTensorsW4AFP8MoE": w4a8,
}
ONLY_REPACKED = (unquantized, mxfp4, integers, w4a8)


def prepare(layer: Any) -> None:
    method = getattr(layer, "scheme", None) or layer.quant_method
    if not (decode := DECODERS.get(type(method).__name__)):
        raise NotEmulatedError(f"experts of {type(method).__name__}")
    if decode is nvfp4 and layer.runner_backend.is_marlin():
        decode = nvfp4_weight_only
    if decode not in ONLY_REPACKED and not getattr(method, "use_mxfp8", False):
        method.process_weights_after_loading(layer)
    config = layer.moe_runner_config
    if config.no_combine:
        raise NotEmulatedError("experts whose outputs the model sums")

    def multiply(x: Tensor, expert: int, which: str) -> Tensor:
        weight, rounding = decode(method, layer, expert, which)
        bias = _read(layer, expert, which, "weight_bias")
        return torch_kernels.multiply(x, weight.to(x.dtype), bias, rounding)

    def run(x: Tensor, expert: int) -> Tensor:
        x = multiply(x, expert, "w13")
        if config.is_gated and getattr(method, "load_up_proj_weight_first", False):
            x = x.roll(x.shape[-1] // 2, -1)
        return multiply(_activate(x, config), expert, "w2")

    def run_all(dispatch_output: Any) -> Any:
        x, (weights, chosen, _) = dispatch_output.hidden_states, dispatch_output.topk_output
        if config.apply_router_weight_on_input:  # Such a model chooses one expert.
            x, weights = x * weights.to(x.dtype), None
        total = torch_kernels.mix_experts(x, chosen, weights, run)
        return StandardCombineInput((total * (config.routed_scaling_factor or 1)).to(x.dtype))

    layer.run_moe_core = run_all


def _activate(x: Tensor, config: Any) -> Tensor:
    """Apply the activation function, as `_fused_moe_kernel_sequence` in fused_moe.py does."""
    alpha, limit = config.gemm1_alpha, config.gemm1_clamp_limit
    if alpha is None and limit is None:
        return torch_kernels.activate(x, config.activation, config.is_gated, config.swiglu_limit)
    if alpha is None or config.activation != "silu":
        raise NotEmulatedError(f"experts with a clamped {config.activation}")
    gate, up = (x[:, ::2], x[:, 1::2]) if config.gate_up_interleaved else x.chunk(2, -1)
    return torch_kernels.gpt_oss_swiglu(gate, up, alpha, limit)


def leave_scaling_to_blocks(model: Any) -> None:
    for block in model.modules():
        experts = getattr(block, "experts", None)
        source = getattr(block, "forward_normal", block).__module__.rpartition(".")[2]
        if isinstance(experts, fused_moe.FusedMoE) and source in SCALE_IN_BLOCKS:
            experts.moe_runner_config.routed_scaling_factor = None


def as_on_cuda(decide: Callable[..., Any]) -> Callable[..., Any]:
    def deciding(*args: Any) -> Any:
        gpu = patch.object(torch.cuda, "get_device_capability", return_value=(10, 0))
        with gpu, patch.object(glm4_moe, "_is_cuda", True):
            return decide(*args)

    return deciding


# On CUDA, GLM runs its shared expert as one more routed expert. It can't run a packed one apart.
_GLM = glm4_moe.Glm4MoeForCausalLM
_GLM.shared_experts_fusion_disable_reason = classmethod(
    as_on_cuda(_GLM.shared_experts_fusion_disable_reason.__func__)
)
CompressedTensorsW4A4Nvfp4MoE.requires_blackwell = False
# Some GPU kernels can't apply `routed_scaling_factor`, so the router does. This one can.
fused_moe._fuses_routed_scaling_factor_in_topk = lambda *_: False
