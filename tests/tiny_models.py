"""Small random models of the real classes, saved as their makers save them.

Each has two layers of width 128, outlier channels, a tokenizer of 320 ids and a chat template.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from quant_pipeline.rehearsal.architectures import ARCHITECTURES as EXAMPLES
from quant_pipeline.rehearsal.architectures import example_config
from quant_pipeline.rehearsal.twin import byte_tokenizer, random_model

ARCHITECTURES = tuple(EXAMPLES)
MIXTURES_OF_EXPERTS = ("qwen3_moe", "mixtral")


def build_tiny_model(
    architecture: str,
    folder: Path,
    dtype: torch.dtype | str = torch.bfloat16,
    *,
    sharded: bool = False,
    stacked_experts: bool = False,
    seed: int = 0,
    **config,
) -> Path:
    """Save a model in `folder`.

    `architecture` is one of ARCHITECTURES, or any other model type that transformers knows.
    `stacked_experts` stores a layer's experts as 3-D tensors. `config` overrides keys of the text
    config, such as `tie_word_embeddings`, `num_hidden_layers` or `intermediate_size`.
    """
    folder = Path(folder)
    model = random_model(example_config(architecture, dtype=dtype, **config), seed)
    model.save_pretrained(
        folder,
        max_shard_size="150KB" if sharded else "5GB",
        save_original_format=not stacked_experts,
    )
    byte_tokenizer().save_pretrained(folder)
    if architecture == "qwen3_5_multimodal":
        _add_prediction_head(folder, model)
        (folder / "preprocessor_config.json").write_text('{"patch_size": 16}\n')
    return folder


def _add_prediction_head(folder, model):
    """Real Qwen3.5 files hold multi-token-prediction weights, which transformers never loads."""
    last = model.model.language_model.layers[-1].state_dict()
    head = {f"mtp.layers.0.{name}": weight.flip(0) for name, weight in last.items()}
    query = last["self_attn.q_proj.weight"]
    head["mtp.fc.weight"] = query.T.contiguous()
    head["mtp.norm.weight"] = query[0].clone()

    file = sorted(folder.glob("*.safetensors"))[-1]
    save_file(load_file(file) | head, file.with_suffix(".new"), {"format": "pt"})
    file.with_suffix(".new").replace(file)
    index = folder / "model.safetensors.index.json"
    if index.exists():
        listing = json.loads(index.read_text())
        listing["weight_map"] |= dict.fromkeys(head, file.name)
        index.write_text(json.dumps(listing))
