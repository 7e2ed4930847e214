"""Write the layout `quant_method: mxfp4`, in which OpenAI publishes gpt-oss.

Only the routed experts are quantized, and each projection of a layer's experts is one tensor.
"""

from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor

from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.export.contents import Contents
from quant_pipeline.export.scales import stored_block_scales
from quant_pipeline.export.small_files import write_json
from quant_pipeline.formats.packing import pack_codes
from quant_pipeline.formats.scheme import E2M1
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.models.inventory import Linear

UNQUANTIZED = ("model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens")


def default_dtype(contents: Contents) -> torch.dtype:
    return torch.bfloat16


def stack_tensors(contents: Contents, stack: QuantizedWeight) -> dict[str, Tensor]:
    scales = stored_block_scales(stack, torch.bfloat16)
    blocks = pack_codes(stack.codes, E2M1).unflatten(-1, (scales.shape[-1], -1))
    return {"blocks": blocks, "scales": scales}


def linear_tensors(
    contents: Contents, name: str, weight: QuantizedWeight, fused: list[QuantizedWeight]
) -> dict[str, Tensor]:
    return {}


def stacked_experts(contents: Contents, modules: dict[str, dict[str, Tensor]]) -> dict[str, Tensor]:
    """Join the tensors of one layer's experts, such as into `experts.down_proj_blocks`."""
    stacks = defaultdict(list)
    for linear in sorted(map(contents.inventory.linears.__getitem__, modules), key=_expert):
        experts, _, projection = linear.name.rsplit(".", 2)
        for part, tensor in modules[linear.name].items():
            stacks[f"{experts}.{projection}_{part}"].append(tensor)
    return {name: torch.stack(tensors) for name, tensors in stacks.items()}


def _expert(linear: Linear) -> int:
    return linear.expert or 0


def write_config(contents: Contents, folder: Path) -> None:
    quantization = {"quant_method": "mxfp4", "modules_to_not_convert": [*UNQUANTIZED, "lm_head"]}
    write_json(folder / "config.json", read_config(folder) | {"quantization_config": quantization})
