"""Choose the twin's value for each size in a config, from the name of its key."""

import re
from collections.abc import Mapping
from typing import Any

WIDTH = 128  # The smallest width that every format's block, and int4's largest group, divides.
HEADS = 4
VOCABULARY = 320

# Upper limits on sizes. Sliding windows and sparse attention's top-k are shorter than any test
# sequence, so that a wrong mask is noticed.
CEILINGS = {
    r"(.*_)?(experts_per_tok(en)?|top_k_experts)|moe_(k|top_?k)": 2,
    r".*shared_experts|.*_groups|mamba_ngroups": 2,
    r".*_experts|zero_expert_num": 4,
    r"n_group|topk_group|num_expert_group": 1,
    r"attention_chunk_size": 32,  # vLLM's KV cache block size must divide it.
    r"sliding_window(_size)?|local_attention|(.*_)?chunk_size": 16,
    r"index(er)?_(topk|block_size|budget)": 16,
    r"rotary_dim|.*_state|(.*_)?state_size|num_position_embeddings": 16,
    r".*vocab_size_base": VOCABULARY,
    r"base_channels": 32,
}
# Sizes that are set to a multiple of the twin's width.
WIDTHS = {
    r".*(head_?dim|d_head)|query_pre_attn_scalar|kv_channels": 1 / HEADS,
    r"(moe|shared)_.*intermediate_size|expert_ffn_hidden_size|share_expert_dim": 1,
    r".*intermediate_size(_mlp)?|.*ffn_(dim|hidden_size)|n_inner": 2,
    r".*(hidden|latent)_(size|dim)|.*_lora_rank|n_embd|d_model|.*embed(_proj)?_dim": 1,
    r"(.*_)?(projection|projector_input|output|out)_dim|adapter_(in_dim|input_size)": 1,
}
KEY_HEADS = r"(.*_)?(key_value|kv|key)_heads"
QUERY_HEADS = r"(.*_)?heads(_per_layer)?|n_head"


def twin_size(key: str, config: Mapping[str, Any], size: int, width: int) -> int:
    """Shrink `size`, the value of `key` in `config`. Cheap or unknown sizes are unchanged."""
    if re.fullmatch(r"(unpadded_)?vocab_size(_per_layer_input)?", key):
        return VOCABULARY
    if (tied := _tied_size(key, config, size, width)) is not None:
        return tied
    for pattern, ceiling in CEILINGS.items():
        if re.fullmatch(pattern, key):
            return min(size, ceiling)
    for pattern, share in WIDTHS.items():
        if re.fullmatch(pattern, key):
            return int(share * width)
    return HEADS if re.fullmatch(QUERY_HEADS, key) else size


def _tied_size(key: str, config: Mapping[str, Any], size: int, width: int) -> int | None:
    """Shrink a size that must keep its relation to another, or return None for other keys."""
    if re.fullmatch(KEY_HEADS, key):
        queries = "linear_num_value_heads" if key.startswith("linear") else "num_attention_heads"
        return HEADS if size == config.get(queries) else min(size, HEADS // 2)
    # Together, a state space model's heads are `expand` times as wide as the model.
    expand = config.get("mamba_expand") or config.get("expand")
    if ("mamba" in key and key.endswith("heads")) or (key == "num_heads" and expand):
        return HEADS * (expand or 2)
    if key == "mamba_d_ssm":
        return width * (expand or 2)
    # An MLA head has a rotary part and a non-rotary part.
    both = (config.get("qk_nope_head_dim") or 0) + (config.get("qk_rope_head_dim") or 0)
    is_both = key in ("head_dim", "qk_head_dim") and size >= both and "qk_nope_head_dim" in config
    return 2 * width // HEADS if is_both else None
