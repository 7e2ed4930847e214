"""Write block FP8 in the layout `quant_method: fp8`, in which DeepSeek publishes its models."""

from pathlib import Path

import torch
from torch import Tensor

from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.export.contents import Contents
from quant_pipeline.export.small_files import write_json
from quant_pipeline.formats.scheme import FP8_BLOCKS
from quant_pipeline.formats.weights import QuantizedWeight


def default_dtype(contents: Contents) -> torch.dtype:
    return torch.bfloat16


def stack_tensors(contents: Contents, stack: QuantizedWeight) -> dict[str, Tensor]:
    """Despite its name, `weight_scale_inv` multiplies the codes."""
    scales = stack.scale_values()
    assert scales is not None
    return {"weight": stack.codes, "weight_scale_inv": scales}


def linear_tensors(
    contents: Contents, name: str, weight: QuantizedWeight, fused: list[QuantizedWeight]
) -> dict[str, Tensor]:
    return {}


def write_config(contents: Contents, folder: Path) -> None:
    # vLLM matches only whole names in this layout, so every unquantized matrix is listed.
    outside = (name for name in contents.matrices if not name.startswith(f"{contents.stack}."))
    matrices = (*outside, *contents.unquantized, *contents.unquantized_in_mtp)
    names = (
        n for matrix in matrices if matrix not in contents.mtp for n in contents.names_of(matrix)
    )
    quantization = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(FP8_BLOCKS.block),
        "modules_to_not_convert": [*dict.fromkeys([*contents.outer_modules, *names])],
    }
    write_json(folder / "config.json", read_config(folder) | {"quantization_config": quantization})
