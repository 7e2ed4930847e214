"""Quantize tiny models with other tools, as their own examples do.

`python peer_tools.py TOOL MODELS OUT MODEL:FORMAT...` runs in the tool's environment, so each
function imports its own tool, and nothing here imports quant_pipeline.
"""

import copy
import gc
import sys
from pathlib import Path

import torch
import transformers


def load(source):
    # AutoRound collects garbage after every step, which is slow if it scans all the imports.
    gc.freeze()
    config = transformers.AutoConfig.from_pretrained(source)
    model = getattr(transformers, config.architectures[0]).from_pretrained(source)
    return model, transformers.AutoTokenizer.from_pretrained(source)


def calibration_tokens():
    return torch.randint(3, 320, (4, 64), generator=torch.Generator().manual_seed(0))


def llm_compressor(source, format, out):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform import QuIPModifier

    ignore = ["lm_head", "re:.*visual.*", "re:.*vision.*", r"re:.*\.gate$", "re:.*linear_attn.*"]

    def nearest(scheme, **options):
        return QuantizationModifier(targets="Linear", scheme=scheme, ignore=ignore, **options)

    cache = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
    recipes = {
        "int4_awq": lambda: [GPTQModifier(targets="Linear", scheme="W4A16", ignore=ignore)],
        "w4a8": lambda: [nearest("W4AFP8")],
        "w4_int8": lambda: [nearest("W4A8")],
        "fp8_cache": lambda: [nearest("FP8", kv_cache_scheme=cache)],
        "rotated": lambda: [
            QuIPModifier(rotations=["v"], transform_type="hadamard", transform_block_size=32),
            nearest("MXFP4"),
        ],
    }
    recipe = recipes[format]() if format in recipes else [nearest(format.upper())]
    model, tokenizer = load(source)
    tokens = calibration_tokens()
    rows = {"input_ids": tokens.tolist(), "attention_mask": torch.ones_like(tokens).tolist()}
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=Dataset.from_dict(rows),
        recipe=recipe,
        num_calibration_samples=len(tokens),
    )
    model.save_pretrained(out, save_compressed=True)
    tokenizer.save_pretrained(out)


def autoround(source, format, out):
    from auto_round import AutoRound

    # A format that names one of AutoRound's integer layouts, and whether it is symmetric.
    integers = {"auto_round": True, "auto_gptq": False, "auto_awq": False}
    schemes = {"fp8": "FP8_STATIC", "int4_awq": "W4A16"} | dict.fromkeys(integers, "W4A16")
    model, tokenizer = load(source)
    tokens = calibration_tokens()
    tool = AutoRound(
        model,
        tokenizer,
        scheme=schemes.get(format, format.upper()),
        dataset=list(tokens.split(1)),
        nsamples=len(tokens),
        seqlen=tokens.shape[1],
        iters=2,
        batch_size=1,
        device_map="cpu",
        enable_torch_compile=False,
        **({"sym": integers[format]} if format in integers else {}),
    )
    layout = format if format in integers else "llm_compressor"
    scratch = out.with_name(f"{out.name}.parts")
    tool.quantize_and_save(str(scratch), format=layout)
    next(scratch.rglob("config.json")).parent.rename(out)


def modelopt(source, format, out):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    presets = {"int4_awq": "INT4_AWQ_CFG", "mxfp4": "W4A8_MXFP4_FP8_CFG"}
    name = format.removesuffix("_cache")
    config = copy.deepcopy(getattr(mtq, presets.get(name, f"{name.upper()}_DEFAULT_CFG")))
    if name != format:
        config["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    model, tokenizer = load(source)
    mtq.quantize(model, config, lambda model: model(calibration_tokens()))
    with torch.inference_mode():
        export_hf_checkpoint(model, export_dir=out)
    tokenizer.save_pretrained(out)


if __name__ == "__main__":
    tool, models, out, *cases = sys.argv[1:]
    for case in cases:
        model, format = case.split(":")
        globals()[tool](Path(models, model), format, Path(out, f"{tool}-{model}-{format}"))
