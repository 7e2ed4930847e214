"""Measure how time and peak memory grow with layers and samples, from calibration to export.

python -m benchmarks.scaling

Each size is a random Llama with SmolLM2-135M's widths, quantized in a separate process.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LENGTH = 256
# Layers and samples.
SIZES = {"base": (2, 4), "ten times the layers": (20, 4), "ten times the samples": (2, 40)}


def build_models(folder: Path) -> None:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from quant_pipeline.preflight.rehearsal.twin import byte_tokenizer

    widths = {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 320}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    for layers in {layers for layers, _ in SIZES.values()}:
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **widths, **heads))
        model.to(torch.bfloat16).save_pretrained(folder / str(layers))
        byte_tokenizer().save_pretrained(folder / str(layers))


def quantize(source: Path, samples: int, format: str, method: str, device: str) -> None:
    import torch

    from quant_pipeline.calibration.calibrate import calibrate
    from quant_pipeline.engines.contract import COMPRESSED_TENSORS
    from quant_pipeline.export import compressed  # noqa: F401 (Imports are not timed.)
    from quant_pipeline.export.checkpoint import export
    from quant_pipeline.planning.feasibility import make_spec
    from quant_pipeline.schema.request import Request

    request = Request(model=str(source), revision="", format=format, method=method)
    spec, tokens = make_spec(request, source), torch.randint(3, 300, (samples, LENGTH))
    clock = time.process_time if device == "cpu" else time.perf_counter
    with tempfile.TemporaryDirectory() as work:
        started, codes = clock(), Path(work, "codes")
        assert calibrate(source, tokens, spec, codes, device).passed
        layouts = dict.fromkeys(request.engine, COMPRESSED_TENSORS)
        assert export(request, source, codes, layouts, Path(work, "export"), device).passed
        seconds = clock() - started
    print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]))


def in_own_process(*arguments: object) -> str:
    """Run this script in a child process, and return its output.

    A child's peak memory starts at its parent's, so the parent must do no heavy work itself.
    """
    command = [sys.executable, "-m", "benchmarks.scaling", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--format", default="nvfp4")
    parser.add_argument("--method", default="best")
    parser.add_argument("--build", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--quantize", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.build:
        return build_models(args.build)
    if args.quantize:
        source, samples = args.quantize
        return quantize(Path(source), int(samples), args.format, args.method, args.device)
    with tempfile.TemporaryDirectory() as folder:
        in_own_process("--build", folder)
        base = None
        for name, (layers, samples) in SIZES.items():
            work = ("--quantize", Path(folder, str(layers)), samples)
            seconds, megabytes = json.loads(in_own_process(*sys.argv[1:], *work).splitlines()[-1])
            base = base or (seconds, megabytes)
            ratios = f"{seconds / base[0]:.1f} | {megabytes / base[1]:.2f}"
            print(f"| {name} | {layers} | {samples} | {seconds:.1f} | {megabytes:.0f} | {ratios} |")
    return None


if __name__ == "__main__":
    main()
