"""The model types that both transformers and a server know, each as a config of real dimensions."""

import copy
import json

import torch
from transformers import AutoConfig
from transformers.models.auto import modeling_auto as auto

from quant_pipeline.engines.model_classes import TABLE
from quant_pipeline.models.shrink import shrink_config
from quant_pipeline.preflight.rehearsal.names import rename_tensors
from quant_pipeline.preflight.rehearsal.twin import byte_tokenizer, random_model

HUNYUAN_7B = {"head_dim": 128, "num_key_value_heads": 8, "intermediate_size": 14336}
ROTARY = {"rope_type": "default", "rope_theta": 10000.0}
ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
# What a class's defaults lack to make a model, or to suit vLLM, modelled on a published one.
PUBLISHED = {
    # tencent/Hunyuan-7B-Instruct and Hunyuan-A13B-Instruct
    "hunyuan_v1_dense": HUNYUAN_7B,
    "hunyuan_v1_moe": HUNYUAN_7B | {"intermediate_size": 3072, "num_experts": 64, "moe_topk": 8},
    # tencent/HunyuanOCR
    "hunyuan_vl": {
        "text_config": HUNYUAN_7B
        | {"hidden_size": 1024, "intermediate_size": 3584}
        | {"rope_parameters": {"rope_type": "default", "mrope_section": [16, 16, 16, 16]}}
    },
    # deepseek-ai/DeepSeek-V2-Lite
    "deepseek_v2": {"num_experts_per_tok": 6, "first_k_dense_replace": 1},
    # stepfun-ai/Step-3.5-Flash
    "step3p7": {"text_config": {"sliding_window": 512}},
    # google/gemma-4-26B-A4B-it, with the shared cache of gemma-4-E4B-it
    "gemma4": {
        "vision_config": {},
        "text_config": {
            "enable_moe_block": True,
            "num_experts": 128,
            "top_k_experts": 8,
            "moe_intermediate_size": 704,
            "num_kv_shared_layers": 12,
        },
    },
    # zai-org/GLM-4.7-Flash and moonshotai/Kimi-K2.5. vLLM routes by keys that transformers omits.
    "glm4_moe_lite": ROUTING | {"first_k_dense_replace": 1},
    "kimi_k25": {
        "text_config": ROUTING | {"model_type": "deepseek_v3"},
        "tie_word_embeddings": False,
    },
    # Qwen/Qwen3-VL-30B-A3B-Instruct
    "qwen3_vl_moe": {
        "text_config": {
            "moe_intermediate_size": 768,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "norm_topk_prob": True,
            "rope_parameters": ROTARY | {"mrope_section": [24, 20, 20], "mrope_interleaved": True},
        }
    },
    # LiquidAI/LFM2-8B-A1B
    "lfm2_moe": {
        "num_hidden_layers": 24,
        "layer_types": [
            "full_attention" if layer in (2, 6, 10, 14, 18, 21) else "conv" for layer in range(24)
        ],
    },
    # nvidia/Minitron-8B-Base
    "nemotron": {"num_key_value_heads": 8, "hidden_size": 4096, "head_dim": 128},
    # ibm-granite/granite-4.0-h-tiny. The defaults have no attention, and can't generate.
    "granitemoehybrid": {
        "hidden_size": 1536,
        "intermediate_size": 512,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "num_local_experts": 64,
        "num_experts_per_tok": 6,
        "mamba_n_heads": 48,
        "mamba_d_state": 128,
        "num_hidden_layers": 40,
        "layer_types": ["attention" if layer % 10 == 5 else "mamba" for layer in range(40)],
    },
}
# The same where no published config was at hand: any values that are valid.
INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
COMPLETED = {
    "gemma3": {"vision_config": {"vision_use_head": False}},
    "qwen4_exp_text": INDEXER,
    "qwen4_exp": {"text_config": INDEXER},
    "cohere_compass": {"text_config": {"rope_parameters": {"full_attention": ROTARY}}},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "4/8"},
    "emu3": {"vocabulary_map": {"<|extra_200|>": 3, "<image>": 4, "<|visual token 000000|>": 5}},
}
# vLLM reads this even to serve text.
KIMI_PROCESSOR = {
    "media_proc_cfg": {
        "merge_kernel_size": 2,
        "temporal_merge_kernel_size": 4,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
}


def shared_types():
    """The types that vLLM knows, each with its class."""
    rows = json.loads(TABLE.read_text())["classes"]
    return types_among(
        {name for row in rows for name in row["architectures"]} | {"Mistral4ForCausalLM"}
    )


def types_among(served):
    """The types that have one of these classes. Servers rename Kimi K2.5's and Mistral 4's."""
    classes = (
        auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    )
    known = {kind: name for kind, name in classes.items() if name in served}
    renamed = {"kimi_k25": "KimiK25ForConditionalGeneration", "mistral4": "Mistral4ForCausalLM"}
    return dict(
        sorted((known | {kind: name for kind, name in renamed.items() if name in served}).items())
    )


def real_config(model_type, classes=None, **values):
    values = (PUBLISHED | COMPLETED).get(model_type, {}) | values
    config = AutoConfig.for_model(model_type, **copy.deepcopy(values))
    name = (classes or shared_types())[model_type]
    config.architectures, config.dtype = [name], torch.bfloat16
    return config


def small_model(model_type, folder, classes=None, **changes):
    """A random model with the features of that config. `changes` go to its text part."""
    config = shrink_config(real_config(model_type, classes))
    config.get_text_config().update(changes)
    return save_random_model(model_type, config, folder, classes)


def save_random_model(model_type, config, folder, classes=None):
    (model := random_model(config)).save_pretrained(folder)
    model.config.architectures = [(classes or shared_types())[model_type]]
    model.config.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    if model_type == "kimi_k25":
        # The published names, which transformers reads but doesn't save.
        rename_tensors(
            folder, lambda name: name.removeprefix("model.").replace("model.blocks", "model.layers")
        )
        (folder / "preprocessor_config.json").write_text(json.dumps(KIMI_PROCESSOR))
    return folder
