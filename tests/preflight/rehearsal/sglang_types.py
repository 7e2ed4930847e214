"""What published models have and SGLang needs, but transformers' defaults and its saving omit."""

import json
import re
from functools import partial

import torch
from safetensors.torch import load_file, save_file

from quant_pipeline.checkpoint.config import text_config
from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.checkpoint.weight_files import SINGLE
from quant_pipeline.models.shrink import shrink_config
from quant_pipeline.preflight.rehearsal.names import rename_tensors
from tests.preflight.rehearsal.model_types import real_config, save_random_model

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


def _flags(kinds, part):
    return [int(part in kind) for kind in kinds]


def _mimo(text):
    heads = {"num_attention_heads": 1, "num_key_value_heads": 2, "head_dim": 1, "v_head_dim": 1}
    return {f"swa_{key}": factor * text[key] for key, factor in heads.items()} | {
        "hybrid_layer_pattern": _flags(text["layer_types"], "sliding"),
        "moe_layer_freq": _flags(text["mlp_layer_types"], "sparse"),
        "layernorm_epsilon": text["rms_norm_eps"],
        "sliding_window_size": text["sliding_window"],
        "add_swa_attention_sink_bias": True,
        "auto_map": {"AutoConfig": "configuration.Config"},
    }


def _minimax_m3(text):
    sparse = _flags(text["layer_types"], "sparse")
    return {
        "moe_layer_freq": _flags(text["mlp_layer_types"], "sparse"),
        "n_shared_experts": 1,
        "scoring_func": "sigmoid",
        "hidden_act": "swigluoai",
        "qk_norm_type": "per_head",
        **dict.fromkeys(("use_qk_norm", "use_gemma_norm", "use_routing_bias"), True),
        "sparse_attention_config": {
            "sparse_attention_freq": sparse,
            "sparse_disable_index_value": sparse,
            "sparse_num_index_heads": text["index_n_heads"],
            "sparse_index_dim": text["index_head_dim"],
            "sparse_block_size": text["index_block_size"],
            "sparse_topk_blocks": text["index_topk_blocks"],
        },
    }


def _kimi_vision(config):
    vision, text = config["vision_config"], config["text_config"]
    sizes = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
    widths = {"mm_hidden_size": vision["hidden_size"], "text_hidden_size": text["hidden_size"]}
    return {f"vt_{key}": vision[key] for key in sizes} | widths


# Values of the full-size config. The default of Cohere's is a model that SGLang has no class for.
FULL_SIZE = {
    "cohere2_vision": {"text_config": {"model_type": "cohere2_moe"}},
    "dbrx": {"attn_config": {"rope_theta": 5e5}},
    "diffusion_gemma": {
        "text_config": {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
    },
    "minimax_m3_vl": {
        "text_config": {
            "layer_types": ["full_attention"] * 3 + ["minimax_m3_sparse"] * 57,
            "mlp_layer_types": ["dense"] * 3 + ["sparse"] * 57,
        }
    },
}
# Values of the small config, or of one of its parts, that decide the shapes of tensors.
BUILT_WITH = {
    "glm5_next": {"text_config": {"index_kpool": 4, "index_kpool_compress": True}},
    # SGLang knows the encoder's sizes only by a name, such as vit_small_patch16_224.
    "nemotron_h_omni": {
        "vision_config": {"hidden_size": 384, "num_hidden_layers": 12, "num_attention_heads": 6},
        "vision_hidden_size": 384,
    },
}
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
    "longcat_flash": lambda _: {"rope_scaling": YARN},
    "mamba2": lambda text: {
        "intermediate_size": text["expand"] * text["hidden_size"],
        "rms_norm": True,
    },
    "minimax_m2": lambda _: {
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "use_qk_norm": True,
    },
    "mimo_v2_flash": _mimo,
    "minimax_m3_vl": _minimax_m3,
    "mistral3": lambda _: {"tie_word_embeddings": True},
    "nemotron_h": lambda text: {"mamba_n_groups": text["n_groups"]},
    "nemotron_h_omni": lambda text: {"mamba_n_groups": text["n_groups"]},
    "phi": lambda text: {"n_inner": text["intermediate_size"]},
    "qwen4_exp": lambda text: {
        "indexer_budget": 512 * text["indexer_compress_ratio"],
        "full_attention_interval": len(text["layer_types"]),
    },
}
# Keys of the vision config, as a function of the whole config.
VISION_KEYS = {
    "kimi_k25": _kimi_vision,
    "minimax_m3_vl": lambda _: {
        "img_token_compression_config": {},
        "position_embedding_type": "rope",
        "rope_mode": "3d",
        "vision_segment_max_frames": None,
    },
    "nemotron_h_omni": lambda _: {
        "args": {"model": "vit_small_patch16_224", "register_multiple": 10}
    },
    "qwen2_vl": lambda _: {"in_chans": 3},
}
# A config class that comes with a model, and only keeps the keys.
CONFIG_CODE = """from transformers import PreTrainedConfig
class Config(PreTrainedConfig):
    model_type = "{}"
"""
DROPPED_KEYS = {"mimo_v2_flash": ("rope_parameters",)}
RENAMED_KEYS = {
    "nemotron_h_omni": {"text_config": "llm_config", "vision_hidden_size": "vit_hidden_size"}
}
# Tensors that transformers drops, each with its number of rows and a tensor that is as wide.
EMBEDDINGS = "visual.vision_model.embeddings.{}position_embedding.weight"
DROPPED = {"paddleocr_vl": {EMBEDDINGS.format("packing_"): (32768, EMBEDDINGS.format(""))}}
# From the names that transformers 5 saves to those of the published files.
VISION_MODEL = {r"vision_tower\.(?!vision_model)": "vision_tower.vision_model."}
RENAMINGS = dict.fromkeys(("gemma3", "lfm2_vl", "llava"), VISION_MODEL) | {
    "deepseek_v4": {r"model\.hc_head\.hc_": "hc_head_", r"\.attn\.norm\.": ".attn.kv_norm."},
    "kimi_k25": {r"encoder\.patch_embed": "patch_embed"},
    "kimi_linear": {r"\.0\.block_sparse_moe\.": ".0.mlp."},
}


def published_model(model_type, folder, classes):
    """A small random model of this type, saved as a published one is."""
    config = shrink_config(real_config(model_type, classes, **FULL_SIZE.get(model_type, {})))
    for key, value in BUILT_WITH.get(model_type, {}).items():
        if isinstance(value, dict):
            getattr(config, key).update(value)
        else:
            setattr(config, key, value)
    save_random_model(model_type, config, folder, classes)
    published = _published_config(model_type, folder)
    (folder / "config.json").write_text(json.dumps(published))
    if "auto_map" in published:
        (folder / "configuration.py").write_text(CONFIG_CODE.format(model_type))
    for old, new in RENAMINGS.get(model_type, {}).items():
        rename_tensors(folder, partial(re.sub, old, new))
    for name, (rows, like) in DROPPED.get(model_type, {}).items():
        tensors = {key: tensor.clone() for key, tensor in load_file(folder / SINGLE).items()}
        tensors[name] = torch.ones(rows, tensors[like].shape[1], dtype=tensors[like].dtype)
        save_file(tensors, folder / SINGLE, {"format": "pt"})
    return folder


def _published_config(model_type, folder):
    config = read_config(folder)
    text = text_config(config)
    if "n_routed_experts" in text:
        text |= DEEPSEEK | text
    if "linear_num_key_heads" in text and "full_attention" in text.get("layer_types", ()):
        text.setdefault("full_attention_interval", _numbers(text, "full_attention")[0])
    text |= KEYS.get(model_type, lambda _: {})(text)
    if model_type in VISION_KEYS:
        config["vision_config"] |= VISION_KEYS[model_type](config)
    for key in DROPPED_KEYS.get(model_type, ()):
        del config[key]
    return {RENAMED_KEYS.get(model_type, {}).get(key, key): config[key] for key in config}
