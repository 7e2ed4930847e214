"""What published models have and SGLang needs, but transformers' defaults and its saving omit."""

import json

from quant_pipeline.checkpoint.config import text_config
from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.preflight.rehearsal.names import rename_tensors

DEEPSEEK = {"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}


def as_published(model_type, folder):
    config = read_config(folder)
    text = text_config(config)
    if "n_routed_experts" in text:
        text |= DEEPSEEK | text
    if "linear_num_key_heads" in text and "full_attention" in text.get("layer_types", ()):
        text.setdefault("full_attention_interval", text["layer_types"].index("full_attention") + 1)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
