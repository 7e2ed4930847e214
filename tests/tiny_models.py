"""Small random models of the real classes, saved as their makers save them.

Each has two layers of width 128, outlier channels, a tokenizer of 320 ids and a chat template.
"""

import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from quant_pipeline.models.shrink import shrink_config
from quant_pipeline.preflight.rehearsal.twin import byte_tokenizer, random_model

# A label, then the model type and the features to turn on.
EXAMPLES = {
    "llama": ("llama", {"num_key_value_heads": 8}),
    "qwen2": ("qwen2", {"num_key_value_heads": 8, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"num_key_value_heads": 8, "use_sliding_window": True}),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True}),
    "qwen3_5": ("qwen3_5_text", {}),
    "qwen3_5_multimodal": ("qwen3_5", {}),
    "mixtral": ("mixtral", {}),
    "gemma3": ("gemma3_text", {}),
    "gemma3_multimodal": ("gemma3", {}),
}
ARCHITECTURES = tuple(EXAMPLES)
MIXTURES_OF_EXPERTS = ("qwen3_moe", "mixtral")
# Each model is built once in a session. Every caller gets its own copy, which it may change.
_saved_files = {}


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
    arguments = (architecture, dtype, sharded, stacked_experts, seed, config)
    if (key := repr(arguments)) not in _saved_files:
        with tempfile.TemporaryDirectory() as scratch:
            _save(Path(scratch), *arguments)
            _saved_files[key] = {file.name: file.read_bytes() for file in Path(scratch).iterdir()}
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for name, contents in _saved_files[key].items():
        # The test may still have an earlier file of this name mapped into memory.
        (folder / name).unlink(missing_ok=True)
        (folder / name).write_bytes(contents)
    return folder


def _save(folder, architecture, dtype, sharded, stacked_experts, seed, config):
    model = random_model(example_config(architecture, dtype=dtype, **config), seed)
    model.save_pretrained(
        folder,
        max_shard_size="150KB" if sharded else "5GB",
        save_original_format=not stacked_experts,
    )
    byte_tokenizer().save_pretrained(folder)
    if architecture in ("qwen3_5_multimodal", "qwen3_5_moe"):
        _add_prediction_head(folder, model)
        (folder / "preprocessor_config.json").write_text('{"patch_size": 16}\n')


def example_config(architecture, dtype="bfloat16", **changes):
    """A small config for a label above, or for any model type. `changes` go to its text part."""
    model_type, features = EXAMPLES.get(architecture, (architecture, {}))
    config = shrink_config(AutoConfig.for_model(model_type, **features))
    values = config.to_dict() | {"dtype": dtype}
    text = values.get("text_config", values)
    text |= {"dtype": dtype} | changes
    if "tie_word_embeddings" in changes:
        values["tie_word_embeddings"] = changes["tie_word_embeddings"]
    for key in ("layer_types", "mlp_layer_types"):
        if kinds := text.get(key):
            text[key] = [kinds[i % len(kinds)] for i in range(text["num_hidden_layers"])]
    return type(config).from_dict(values)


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
