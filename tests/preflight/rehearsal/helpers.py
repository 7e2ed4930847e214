import json
import random

from quant_pipeline.schema.request import Request

LLAMA_8B = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
LLAMA_70B = LLAMA_8B | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
QWEN3_235B = {
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "head_dim": 128,
    "moe_intermediate_size": 1536,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 94,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
}


def config_only(folder, config, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def text_file(folder):
    """Quicker to calibrate on than text that the model writes."""
    letters = random.Random(0).choices
    rows = ({"text": "".join(letters("etaoin shrdlu,. cmfwyp", k=120))} for _ in range(24))
    file = folder / "text.jsonl"
    file.write_text("\n".join(map(json.dumps, rows)))
    return str(file)


def request(format="nvfp4", **options):
    options = {"samples": 16, "length": 512, "device": "cpu"} | options
    return Request(model="model", revision="0", format=format, **options)
