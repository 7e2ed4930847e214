"""Find the parameters that a load left unfilled, and the tensors of the files that it ignored."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor, nn

from quant_pipeline.serving.sglang_cpu.probe.tracing import Tracer

_NEMOTRON_VL = (
    "NemotronH_Nano_VL_V2",
    "NemotronH_Nano_Omni_Reasoning_V3",
    "NemotronH_Omni_Reasoning_V3",
)
# SGLang has a default for these parameters, or doesn't use them.
OPTIONAL = r"g_idx|deepstack|\.[kv]_scale$|\.w(13|2)_weight_bias$"
OPTIONAL_IN = {
    "FalconH1ForCausalLM": r"\.[qk]_norm\.",
    "FlintForCausalLM": r"\.expert_bias$",
    "GlmOcrForConditionalGeneration": r"^visual\.(embeddings|post_conv_layernorm)\.",
    "MiniMaxM3SparseForConditionalGeneration": r"^vision_tower\..*\.post_layernorm\.",
    # The released models have no such biases or gains, which start as zeros and ones.
    "MllamaForConditionalGeneration": r"^vision_model\..*\.self_attn\.(qkv_)?proj\.bias$",
    **dict.fromkeys(_NEMOTRON_VL, r"^vision_model\..*\.ls[12]$"),
}
# Loaders skip these tensors on purpose.
NEEDLESS = r"\.(weight_shape|inv_freq|g_idx)$"
# An MTP layer is given these by the model that it drafts for.
BORROWED = r"embed_tokens\.|lm_head\."


def fault(kind: str, subject: str, message: str) -> dict[str, str]:
    return {"kind": kind, "subject": subject, "message": message}


def unfilled(model: nn.Module, tracer: Tracer, mtp: bool) -> Iterator[dict[str, str]]:
    for name, parameter in model.named_parameters():
        if re.search(OPTIONAL, name) or _is_unread(model, name):
            continue
        if mtp and re.search(BORROWED, name):
            continue
        if (share := _filled_share(parameter, tracer)) < 1 and not _is_padded(model, name, tracer):
            part = f"{1 - share:.0%} of " if share else ""
            whose = "its MTP layer's" if mtp else "its"
            yield fault("unfilled", name, f"It left {part}{whose} parameter {name} unfilled.")


def _is_unread(model: nn.Module, name: str) -> bool:
    """Return whether the forward pass never reads a parameter, or the unfilled part of it."""
    *path, leaf = name.split(".")
    module, parent = (model.get_submodule(".".join(parts)) for parts in (path, path[:-1]))
    if leaf.endswith("input_scale"):
        config = getattr(getattr(module, "quant_method", None), "quant_config", None)
        if getattr(config, "is_w4a16", False):
            return True
    # A layer that reuses another's KV cache discards its own keys and values. Their per-tensor
    # scales still count, as the largest is applied to the queries.
    if getattr(parent, "is_kv_shared_layer", False):
        return path[-1] == "k_norm" or (path[-1] == "qkv_proj" and getattr(module, leaf).ndim > 1)
    return bool(re.search(OPTIONAL_IN.get(type(model).__name__, "(?!)"), name))


def _is_padded(model: nn.Module, name: str, tracer: Tracer) -> bool:
    """Return whether all experts came as one tensor, which their kernel pads to its tiles."""
    method = getattr(model.get_submodule(name.rpartition(".")[0]), "quant_method", None)
    stack = model.get_parameter(name)
    shapes = (write.target.shape for write in tracer.history(stack).writes if write.is_loaded)
    is_stacked = any(len(shape) == stack.ndim and shape[0] == len(stack) for shape in shapes)
    return type(method).__name__ == "Mxfp4MoEMethod" and is_stacked


def _filled_share(parameter: Tensor, tracer: Tracer) -> float:
    history = tracer.history(parameter)
    if history.stored or not parameter.numel():
        return 1
    regions = {write.target for write in history.writes if write.is_loaded}
    filled = sum(region.bytes for region in regions) if history.origins else 0
    return filled / (parameter.numel() * parameter.element_size())


def used(model: nn.Module, tracer: Tracer) -> set[str]:
    """Return the tensors of the files whose values reached the model."""
    return {
        name
        for module in model.modules()
        for value in (
            *module._parameters.values(),
            *module._buffers.values(),
            *vars(module).values(),
        )
        if isinstance(value, Tensor)
        for name in tracer.history(value).origins
    }


def unused(files: dict[str, Path], used: set[str]) -> Iterator[dict[str, str]]:
    """Report the KV cache scales that were dropped, and any other tensor of a loaded module."""
    modules = {name.rpartition(".")[0] for name in used}
    for name in files:
        is_needed = name.rpartition(".")[0] in modules or name.endswith((".k_scale", ".v_scale"))
        if is_needed and name not in used and not re.search(NEEDLESS, name):
            kept = name.replace(".kv_a_proj_with_mqa.", ".q_a_proj.")
            # Of the per-tensor scales of these two, SGLang keeps only the first.
            if kept not in used or not _read(files, kept).equal(_read(files, name)):
                yield fault("unused", name, f"It ignored the tensor {name}.")


def _read(files: dict[str, Path], name: str) -> Tensor:
    with safe_open(files[name], "pt") as tensors:
        return tensors.get_tensor(name)


def misread(model: Any) -> Iterator[dict[str, str]]:
    """Find latent attention whose absorbed weights were cut from packed codes."""
    for name, module in model.named_modules():
        absorbed = getattr(module, "w_kc", None)
        if isinstance(absorbed, Tensor) and not absorbed.is_floating_point():
            message = f"It takes the packed codes of {name}.kv_b_proj for that layer's weights."
            yield fault("misread", f"{name}.kv_b_proj", message)
