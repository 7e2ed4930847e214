"""Small models with the parts of today's large releases, each with an MTP layer."""

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from quant_pipeline.models.twin_sizes import VOCABULARY
from quant_pipeline.preflight.rehearsal.twin import byte_tokenizer, random_model

# Two ranks each hold a whole block of 128.
WIDTH = 256
DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
LINEAR_ATTENTION = DECODER | {
    "head_dim": 128,
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mtp_num_hidden_layers": 1,
}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": WIDTH}
SHARED = (DECODER | ROUTED) | {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "num_nextn_predict_layers": 1,
}
VISION = {
    "depth": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_heads": 2,
    "out_hidden_size": WIDTH,
    "num_position_embeddings": 16,
}
QWEN_EXPERTS = ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": WIDTH}
CONFIGS = {
    "qwen3_5": {"text_config": LINEAR_ATTENTION, "vision_config": VISION},
    "qwen3_5_moe": {"text_config": LINEAR_ATTENTION | QWEN_EXPERTS, "vision_config": VISION},
    "glm4_moe": SHARED | {"head_dim": 128},
    "deepseek_v3": SHARED | {"num_key_value_heads": 4, "q_lora_rank": 128, "kv_lora_rank": 128},
}


def build_released_model(model_type, folder, **changes):
    config = AutoConfig.for_model(model_type, dtype="bfloat16", **CONFIGS[model_type] | changes)
    random_model(config).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    stored = {
        name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()
    }
    layer, joiner, norms = (
        "model.layers.2",
        "model.layers.2.eh_proj",
        ["enorm", "hnorm", "shared_head.norm"],
    )
    if "qwen" in model_type:
        layer, joiner, norms = (
            "mtp.layers.0",
            "mtp.fc",
            ["norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"],
        )
    for name in list(stored):
        if tail := name.partition(".layers.1.")[2]:
            stored[f"{layer}.{tail}"] = stored[name].flip(0)
    stored[f"{joiner}.weight"] = torch.eye(WIDTH, 2 * WIDTH, dtype=torch.bfloat16)
    for norm in norms:
        stored[f"{joiner.rpartition('.')[0]}.{norm}.weight"] = torch.ones(WIDTH).bfloat16()
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    return folder
