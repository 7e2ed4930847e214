"""Random LoRA adapters, saved as PEFT saves them."""

import json

import torch
from safetensors.torch import save_file

from quant_pipeline.checkpoint.adapter import CONFIG, WEIGHTS
from quant_pipeline.models.inventory import take_inventory


def build_adapter(
    model, folder, strength=0.05, rank=4, only=lambda linear: not linear.kept, **config
):
    generator, tensors = torch.Generator().manual_seed(0), {}
    linears = [*filter(only, take_inventory(model).linears.values())]
    for linear in linears:
        for part, shape in (("A", (rank, linear.columns)), ("B", (linear.rows, rank))):
            factor = strength * torch.randn(shape, generator=generator)
            tensors[f"base_model.model.{linear.name}.lora_{part}.weight"] = factor.bfloat16()
    targets = sorted({linear.name.rpartition(".")[2] for linear in linears})
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets}
    settings["base_model_name_or_path"] = str(model)
    folder.mkdir(parents=True)
    (folder / CONFIG).write_text(json.dumps(settings | config))
    save_file(tensors, folder / WEIGHTS)
    return folder
