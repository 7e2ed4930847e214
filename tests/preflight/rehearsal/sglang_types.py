"""What published models have and SGLang needs, but transformers' defaults and its saving omit."""

import json
import re
from functools import partial

from quant_pipeline.checkpoint.config import text_config
from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.preflight.rehearsal.names import rename_tensors

DEEPSEEK = {"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 16,
    "original_max_position_embeddings": 65536,
}
RATIOS = {"heavily_compressed_attention": 128, "compressed_sparse_attention": 4}


def _numbers(text, kind):
    return [index + 1 for index, own in enumerate(text["layer_types"]) if own == kind]


def _kda(text):
    sizes = {"head_dim": text["linear_head_dim"], "num_heads": text["linear_num_heads"]}
    layers = {"kda_layers": "linear_attention", "full_attn_layers": "full_attention"}
    sizes |= {key: _numbers(text, kind) for key, kind in layers.items()}
    return {
        "linear_attn_config": sizes | {"short_conv_kernel_size": 4},
        "first_k_dense_replace": 1,
        "mla_use_nope": True,
    }


# Keys of the text config that decide the shapes of tensors.
BUILT_WITH = {"glm5_next": {"index_kpool": 4, "index_kpool_compress": True}}
# Keys of the text config, as a function of it.
KEYS = {
    "deepseek_v2": lambda _: {"n_group": 1, "topk_group": 1, "topk_method": "greedy"},
    "deepseek_v4": lambda text: {
        "compress_ratios": [RATIOS[kind] for kind in text["layer_types"]],
        "num_hash_layers": 1,
        "rope_parameters": YARN,
    },
    "exaone4": lambda _: {"sliding_window_pattern": "LLLG"},
    "exaone_moe": lambda text: {"is_moe_layer": [k == "sparse" for k in text["mlp_layer_types"]]},
    "gemma2": lambda text: {"hidden_act": text["hidden_activation"]},
    "gemma4_unified": lambda _: {"hidden_size_per_layer_input": 0},
    "glm5_next": lambda text: {"first_k_dense_replace": text["mlp_layer_types"].count("dense")},
    "glm_ocr": lambda _: {"attention_bias": False},
    "hunyuan_v1_dense": lambda _: {"use_qk_norm": True},
    "hunyuan_v1_moe": lambda text: {
        "use_qk_norm": True,
        "use_mixed_mlp_moe": True,
        "num_shared_expert": 1,
        "moe_intermediate_size": text["intermediate_size"],
    },
    "hy_v3": lambda _: {"route_norm": True, "first_k_dense_replace": 1},
    "kimi_k25": lambda _: {"architectures": ["DeepseekV3ForCausalLM"]},
    "kimi_linear": _kda,
    "mamba2": lambda text: {
        "intermediate_size": text["expand"] * text["hidden_size"],
        "rms_norm": True,
    },
    "minimax_m2": lambda _: {
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "use_qk_norm": True,
    },
    "mistral3": lambda _: {"tie_word_embeddings": True},
    "nemotron_h": lambda text: {"mamba_n_groups": text["n_groups"]},
    "phi": lambda text: {"n_inner": text["intermediate_size"]},
    "qwen4_exp": lambda text: {
        "indexer_budget": 512 * text["indexer_compress_ratio"],
        "full_attention_interval": len(text["layer_types"]),
    },
}
# From the names that transformers 5 saves to those of the published files.
VISION_MODEL = {r"vision_tower\.(?!vision_model)": "vision_tower.vision_model."}
RENAMINGS = dict.fromkeys(("gemma3", "lfm2_vl", "llava"), VISION_MODEL) | {
    "deepseek_v4": {r"model\.hc_head\.hc_": "hc_head_", r"\.attn\.norm\.": ".attn.kv_norm."},
    "kimi_k25": {r"encoder\.patch_embed": "patch_embed"},
    "kimi_linear": {r"\.0\.block_sparse_moe\.": ".0.mlp."},
}


def as_published(model_type, folder):
    config = read_config(folder)
    text = text_config(config)
    if "n_routed_experts" in text:
        text |= DEEPSEEK | text
    if "linear_num_key_heads" in text and "full_attention" in text.get("layer_types", ()):
        text.setdefault("full_attention_interval", _numbers(text, "full_attention")[0])
    text |= KEYS.get(model_type, lambda _: {})(text)
    if model_type == "qwen2_vl":
        config["vision_config"]["in_chans"] = 3
    if model_type == "kimi_k25":
        vision = config["vision_config"]
        sizes = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
        vision |= {f"vt_{key}": vision[key] for key in sizes}
        vision |= {"mm_hidden_size": vision["hidden_size"], "text_hidden_size": text["hidden_size"]}
    (folder / "config.json").write_text(json.dumps(config))
    for old, new in RENAMINGS.get(model_type, {}).items():
        rename_tensors(folder, partial(re.sub, old, new))
    return folder
