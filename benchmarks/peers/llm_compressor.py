"""Run llm-compressor's GPTQ, its data-free path, or AutoRound through its modifier."""

from typing import Any

import torch
from auto_round.data_type import nvfp
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import model_free_ptq, oneshot
from llmcompressor.modifiers.autoround import AutoRoundModifier
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.peers.job import Job, serve

PRESETS = {
    "fp8": "FP8",
    "nvfp4": "NVFP4",
    "int4_awq": "W4A16",
    "mxfp4": "MXFP4",
    "mxfp8": "MXFP8",
    "fp8_dynamic": "FP8_DYNAMIC",
    "fp8_block": "FP8_BLOCK",
    "nvfp4a16": "NVFP4A16",
    "w4a8": "W4AFP8",
}


def modifiers(job: Job) -> list[Any]:
    # AutoRound knows the FP4 formats only by their presets' names.
    targets: dict[str, Any] = {"targets": "Linear", "scheme": PRESETS[job.format]}
    if job.format == "int4_awq":
        scheme = preset_name_to_scheme(PRESETS[job.format], ["Linear"])
        scheme.weights.group_size = job.int4_group
        targets = {"config_groups": {"group_0": scheme}}
    targets["ignore"] = ["lm_head", "re:.*router.*"]
    if job.method == "autoround":
        return [AutoRoundModifier(iters=50, batch_size=1, **targets)]
    if job.method == "autoround_defaults":
        return [AutoRoundModifier(**targets)]
    return [GPTQModifier(**targets)]


def quantize(job: Job) -> dict[str, Any]:
    if job.method == "model_free":
        ignore = ["lm_head", "re:.*embed_tokens"]
        model_free_ptq(job.model, job.checkpoint, PRESETS[job.format], ignore=ignore, device="cpu")
        return {}
    if job.fuse:
        # AutoRound does not compile its NVFP4 cast, which takes most of its rounding time on a CPU.
        nvfp.cast_to_fp4 = torch.compile(nvfp.cast_to_fp4, dynamic=True)
    model = AutoModelForCausalLM.from_pretrained(job.model)
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    masks = [[1] * len(ids) for ids in job.tokens]
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=Dataset.from_dict({"input_ids": job.tokens, "attention_mask": masks}),
        recipe=modifiers(job),
        num_calibration_samples=len(job.tokens),
        max_seq_length=len(job.tokens[0]),
        shuffle_calibration_samples=False,
    )
    model.save_pretrained(str(job.checkpoint), save_compressed=True)
    tokenizer.save_pretrained(job.checkpoint)
    return {"checkpoint": str(job.checkpoint)}


if __name__ == "__main__":
    serve(quantize)
