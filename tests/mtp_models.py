"""Small models whose MTP layer drafts well, as a trained one does."""

import torch
from safetensors.torch import load_file, save_file

from quant_pipeline.models.inventory import take_inventory
from quant_pipeline.models.mtp import find_mtp
from tests.conformance.released_models import WIDTH, build_released_model


def build_drafting_model(model_type, folder, hidden_share=0.1, **changes):
    """The first layer adds little, and the MTP layer repeats the second on the next embedding."""
    build_released_model(model_type, folder, **changes)
    inventory, generator = take_inventory(folder), torch.Generator().manual_seed(0)
    layout, file = find_mtp(inventory), folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name in tensors:
        if layout.is_in_block(name):
            tensors[name] = tensors[layout.in_template(name)].clone()
        if ".layers.0." in name and "mtp" not in name and name.endswith(OUTPUTS):
            tensors[name] *= 0.002
    trunk, modules = inventory.stack.rpartition(".")[0], layout.modules
    offset, size = float("qwen" in model_type), tensors[f"{trunk}.embed_tokens.weight"].std()
    # Unequal gains, so that one norm in the place of another shows.
    gains = (0.3 * torch.randn(2, WIDTH, generator=generator)).exp()
    mixing = hidden_share * torch.randn(WIDTH, WIDTH, generator=generator) / WIDTH**0.5
    weights = {
        modules.embedding_norm: gains[0] - offset,
        modules.hidden_norm: gains[1] - offset,
        modules.projection: size * torch.cat([torch.diag(1 / gains[0]), mixing], 1),
        modules.final_norm: tensors[f"{trunk}.norm.weight"].clone(),
    }
    if layout.is_numbered:
        weights[f"{modules.block}.embed_tokens"] = tensors[f"{trunk}.embed_tokens.weight"].clone()
        weights[f"{modules.block}.shared_head.head"] = tensors["lm_head.weight"].clone()
    tensors |= {f"{name}.weight": weight.bfloat16() for name, weight in weights.items()}
    file.unlink()
    save_file(tensors, file, {"format": "pt"})
    return folder


OUTPUTS = ("o_proj.weight", "out_proj.weight", "down_proj.weight", "down_proj")
