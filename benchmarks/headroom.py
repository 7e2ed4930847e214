"""Measure how the headroom of NVFP4's input scales affects KL on two data sets, and answer length.

python -m benchmarks.headroom MODEL CHECKPOINT USUAL.jsonl OTHER.jsonl

The checkpoint's weights are dequantized into the whole model, in float32. Its activations are then
quantized under each multiple of the stored input scales.
"""

import argparse
from pathlib import Path
from statistics import fmean

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.protocol import Protocol
from quant_pipeline.formats.rounding import round_inputs
from quant_pipeline.inspector.numbers.reader import read_linear
from quant_pipeline.inspector.numbers.simulation import as_unquantized
from quant_pipeline.inspector.stored import StoredCheckpoint
from quant_pipeline.loadtest.on_transformers import encode_prompt
from quant_pipeline.runtime.evaluation import compare
from quant_pipeline.serving.embedded.worker import Worker
from quant_pipeline.tasks.answers import describe_answer, prompt_texts
from quant_pipeline.tasks.paired import Ratio


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("texts", nargs=2)
    parser.add_argument("--multiples", type=float, nargs="+", default=[1 / 8, 1, 16, 256])
    parser.add_argument("--answers", type=int, default=32)
    parser.add_argument("--answer-tokens", type=int, default=256)
    args = parser.parse_args()

    worker, tokenizer = Worker(), AutoTokenizer.from_pretrained(args.model)
    model = worker.model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    texts = [
        torch.tensor(Protocol(args.model, "", file, windows=4).evaluation_tokens())
        for file in args.texts
    ]
    prompts = [encode_prompt(tokenizer, text) for text in prompt_texts(args.answers)]

    def predictions(tokens: torch.Tensor) -> list[torch.Tensor]:
        return [model(ids[None]).logits[0].log_softmax(-1) for ids in tokens]

    def answers() -> dict[str, list[float]]:
        cap = args.answer_tokens
        described = [
            describe_answer(tokenizer.decode(ids), len(ids), cap)
            for ids in worker.generate(prompts, cap)
        ]
        return {key: [answer[key] for answer in described] for key in described[0]}

    def row(label: str, kls: list[float], measures: dict[str, list[float]]) -> None:
        ratio = Ratio.of(original["tokens"], measures["tokens"], identical=measures is original)
        low, high = (end - 1 for end in ratio.interval)
        cells = [
            label,
            *(f"{kl:.3f}" for kl in kls),
            f"{ratio.value - 1:+.0%} ({low:+.0%} to {high:+.0%})",
        ]
        cells += [f"{fmean(measures[key]):.0%}" for key in ("capped", "looping")]
        print(f"| {' | '.join(cells)} |", flush=True)

    expected, original = [*map(predictions, texts)], answers()
    row("The original", [0, 0], original)
    stored, multiple = StoredCheckpoint(args.checkpoint), torch.ones(())
    model.load_state_dict(dict(as_unquantized(stored)), strict=False)
    for name in stored.known:
        linear = read_linear(stored, name)
        model.get_submodule(name).register_forward_pre_hook(
            lambda _, x, inputs=linear.scheme.inputs, scale=linear.input_scale: round_inputs(
                x[0], inputs, scale * multiple
            )
        )
    for factor in args.multiples:
        multiple.fill_(factor)
        kls = [
            compare(reference, predictions(ids), ids).kl
            for reference, ids in zip(expected, texts, strict=True)
        ]
        row(f"{factor:g}", kls, answers())


if __name__ == "__main__":
    main()
