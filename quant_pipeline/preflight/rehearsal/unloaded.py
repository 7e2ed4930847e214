"""Add to a twin the tensors that are in the source's files but that transformers never loads.

These tensors, such as MTP layers, pass through the export and its checks like any others. Only
their names are known.
"""

import re
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from quant_pipeline.checkpoint.weight_files import SINGLE
from quant_pipeline.models.inventory import Inventory, take_inventory
from quant_pipeline.models.source import Source

_IN_A_LAYER = re.compile(r"(.*?)\.(\d+)\.(.*)")
_EXPERT = re.compile(r"\.experts\.(\d+)\.")
_TO_TOKENS = re.compile(r"(embed_tokens|head)\.weight$")
# This projection takes a hidden state together with the next token's embedding.
_JOINING = re.compile(r"\.(eh_proj|fc|input_proj|mtp_linear_proj\.\d+)\.weight$")


def add_unloaded_tensors(model: Inventory, folder: Path) -> None:
    twin, tensors = take_inventory(folder), load_file(folder / SINGLE)
    # An MTP layer's experts may be stored one by one, even if the decoder's are stacked.
    routed = (linear for linear in twin.linears.values() if linear.expert is not None)
    shapes = tensors | {
        x.weight: matrix.contiguous() for x, matrix in Source(folder).matrices(routed)
    }
    # Index the twin's tensors by their name within a layer, to borrow their shapes.
    known = {
        match[3]: shapes[name]
        for name in shapes
        if (match := _IN_A_LAYER.fullmatch(name)) and match[1] == twin.stack
    }
    experts = 1 + max(linear.expert or 0 for linear in twin.linears.values())
    added = {}
    for name in model.unloaded:
        if (expert := _EXPERT.search(name)) and int(expert[1]) >= experts:
            continue
        like = None
        if match := _IN_A_LAYER.fullmatch(name):
            stack, index, like = match[1], 0, known.get(match[3])
            if stack == model.stack:
                # Put the tensor after the twin's last layer or within it, as in the source.
                stack, index = twin.stack, twin.layer_count - (int(match[2]) < model.layer_count)
            name = f"{stack}.{index}.{match[3]}"
        added[name] = _stand_in(name, twin) if like is None else like.clone()
    # Unlink rather than overwrite, because the old file is still memory-mapped.
    (folder / SINGLE).unlink()
    save_file(added | tensors, folder / SINGLE, {"format": "pt"})


def _stand_in(name: str, twin: Inventory) -> Tensor:
    """Make a tensor in the shape that an engine's loader expects of an MTP layer."""
    vocabulary, width = twin.head.rows, twin.head.columns
    if not name.endswith(".weight") or "norm" in name:
        return torch.ones(width, dtype=twin.dtype)
    rows = vocabulary if _TO_TOKENS.search(name) else width
    columns = width * (2 if _JOINING.search(name) else 1)
    # The values are random, so that the draft depends on both the token and the hidden state.
    weight = torch.randn(rows, columns, generator=torch.Generator().manual_seed(0))
    return (weight / columns**0.5).to(twin.dtype)
