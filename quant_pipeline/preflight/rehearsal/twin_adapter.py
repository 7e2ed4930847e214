"""A random adapter for the twin, so that the rehearsal shows whether an engine serves adapters."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch

from quant_pipeline.checkpoint.adapter import CONFIG, WEIGHTS, read_adapters
from quant_pipeline.checkpoint.writing import write_tensors
from quant_pipeline.models.adapters import adapted_linears
from quant_pipeline.models.inventory import Inventory

RANK = 8


def twin_adapters(
    folders: Sequence[str], model: Inventory, twin: Inventory, out: Path
) -> list[str]:
    """Write one adapter on every kind of linear layer that any of the model's adapters has."""
    adapted = (adapted_linears(adapter, model) for adapter in read_adapters(folders))
    if not (roles := {linear.role for linears in adapted for linear in linears.values()}):
        return []
    generator, tensors = torch.Generator().manual_seed(0), {}
    linears = [linear for linear in twin.linears.values() if linear.role in roles]
    for linear in linears:
        for part, shape in (("A", (RANK, linear.columns)), ("B", (linear.rows, RANK))):
            factor = 0.05 * torch.randn(shape, generator=generator)
            tensors[f"base_model.model.{linear.name}.lora_{part}.weight"] = factor
    targets = sorted({linear.name.rpartition(".")[2] for linear in linears})
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": targets}
    out.mkdir()
    (out / CONFIG).write_text(json.dumps(config))
    write_tensors(out / WEIGHTS, tensors, {"format": "pt"})
    return [str(out)]
