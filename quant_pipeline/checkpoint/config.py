"""Read facts from config.json, whose keys and nesting differ between model families."""

import re
from collections.abc import Mapping
from typing import Any

Config = Mapping[str, Any]


DTYPE_KEYS = ("dtype", "torch_dtype")
_CHOSEN_EXPERTS = r"(.*_)?(experts_per_tok(en)?|top_k_experts)|moe_(k|top_?k)"
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def text_config(config: Config) -> Config:
    """Return the language model's part of a multimodal config, or else the whole config."""
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def declared_dtype(config: Config) -> Any:
    values = (part.get(key) for part in (config, text_config(config)) for key in DTYPE_KEYS)
    return next(filter(None, values), None)


def is_qwen3_5(config: Config) -> bool:
    return str(config.get("model_type", "")).startswith("qwen3_5")


def expert_count(config: Config) -> int:
    counts = (text_config(config).get(key) for key in _EXPERT_COUNTS)
    return next((count for count in counts if count and isinstance(count, int)), 0)


def experts_per_token(config: Config) -> int | None:
    """Return the number of routed experts that a router chooses for each token."""
    text = text_config(config)
    counts = (text[key] for key in text if re.fullmatch(_CHOSEN_EXPERTS, key))
    return next((count for count in counts if count and isinstance(count, int)), None)


def has_experts(config: Config) -> bool:
    return expert_count(config) > 0


def has_recurrent_state(config: Config) -> bool:
    """Whether some layers keep a state for each sequence, as Mamba and linear attention do."""
    text = text_config(config)
    names = [*(key for key in text if text[key]), *map(str, text.get("layer_types") or ())]
    return any(re.search("mamba|ssm_|linear_(att|conv)|conv_(kernel|L)", name) for name in names)


def is_dense_qwen3_5(config: Config) -> bool:
    return is_qwen3_5(config) and not has_experts(config)


def sees_images(config: Config) -> bool:
    return bool(config.get("vision_config"))


def is_tied(config: Config) -> bool:
    return any(part.get("tie_word_embeddings") for part in (config, text_config(config)))


def context_length(config: Config) -> int | None:
    return text_config(config).get("max_position_embeddings")


def longest_context(config: Config) -> int | None:
    """Return the context length that the config's RoPE scaling, if any, extends the model to."""
    text, length = text_config(config), context_length(config)
    if not length:
        return None
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    trained = rope.get("original_max_position_embeddings") or length
    return max(length, int(trained * (rope.get("factor") or 1)))
