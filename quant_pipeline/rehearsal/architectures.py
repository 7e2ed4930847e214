"""Example configs of the architectures that the docs' table and the tests cover.

The pipeline never consults this list: it learns each model from the model itself.
"""

from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from quant_pipeline.rehearsal.shrink import shrink_config

# A label, then the model type and the features to turn on.
ARCHITECTURES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", {"num_key_value_heads": 8}),
    "qwen2": ("qwen2", {"num_key_value_heads": 8, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"num_key_value_heads": 8, "use_sliding_window": True}),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True}),
    "qwen3_5": ("qwen3_5_text", {}),
    "qwen3_5_multimodal": ("qwen3_5", {}),
    "mixtral": ("mixtral", {}),
    "gemma3": ("gemma3_text", {}),
}


def example_config(architecture: str, dtype: Any = "bfloat16", **changes: Any) -> PreTrainedConfig:
    """A small config for a label above, or for any model type. `changes` go to its text part."""
    model_type, features = ARCHITECTURES.get(architecture, (architecture, {}))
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
