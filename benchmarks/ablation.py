"""Measure the effect of each calibration step, and print rows for the docs' ablation table.

python -m benchmarks.ablation TEXT.jsonl nvfp4:gptq nvfp4:best "nvfp4:best, folded"

A variant is folded only if ", folded" follows its name.

The first 16 documents are the calibration data and the later ones are scored, so the benchmark's
evaluation data is never used for tuning.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.protocol import Protocol
from quant_pipeline.calibration.calibrate import calibrate
from quant_pipeline.calibration.codes import Codes
from quant_pipeline.calibration.methods import method_for
from quant_pipeline.formats import FORMATS
from quant_pipeline.hub.fetch import fetch_model, resolve_model
from quant_pipeline.runtime.driver import run_model
from quant_pipeline.runtime.reference import Reference
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.schema.spec import QuantSpec

FOLDED = ", folded"
# Each variant is a method, and the `Method` fields to override.
VARIANTS = {
    "rtn": ("rtn", {}),
    "gptq": ("gptq", {}),
    "gptq without token weights": ("gptq", {"weigh_tokens": False}),
    "gptq without scale search": ("gptq", {"search_scales": False}),
    "best": ("best", {}),
    "best without sequential fit": ("best", {"sequential": False}),
    "best with descent, not sequential": ("best", {"sequential": False, "descent_sweeps": 1}),
    "best with descent": ("best", {"descent_sweeps": 1}),
    "best without scale search": ("best", {"search_scales": False}),
    "best without descent": ("best", {"descent_sweeps": 0}),
    "best with ridge 16": ("best", {"ridge": 16.0}),
    "best with ridge 64": ("best", {"ridge": 64.0}),
    "best with dynamic groups": ("best", {"dynamic_groups": True}),
    "best with experts apart": ("best", {"sequential_experts": False}),
    "best with dynamic groups, not sequential": (
        "best",
        {"sequential": False, "dynamic_groups": True},
    ),
    "max": ("max", {}),
    "max without row weights": ("max", {"weigh_rows": False}),
    "max without saliency": ("max", {"saliency": False}),
    "max without two sides": ("max", {"two_sided": False}),
    "max without the loss": ("max", {"weigh_rows": False, "saliency": False, "two_sided": False}),
    "max with static groups": ("max", {"dynamic_groups": False}),
    "max without octaves": ("max", {"align_octaves": False}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="; ".join(VARIANTS))
    parser.add_argument("text", type=Path)
    parser.add_argument("rows", nargs="+", metavar="FORMAT:VARIANT")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=32)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--int4-group", type=int, default=Protocol.int4_group)
    args = parser.parse_args()

    source = fetch_model(resolve_model(args.model))
    protocol = Protocol(args.model, str(args.text), evaluation="", windows=args.windows)
    calibration = torch.tensor(protocol.calibration_tokens())
    development = torch.tensor(protocol.development_tokens())
    model = StreamedModel(source, args.device)
    reference = Reference.run(model, development)
    linears = tuple(name for name, linear in model.inventory.linears.items() if not linear.kept)
    for row in args.rows:
        format, _, variant = row.partition(":")
        method, changes = VARIANTS[variant.removesuffix(FOLDED)]
        fold = variant.endswith(FOLDED)
        spec = QuantSpec(format, method, linears, int4_group=args.int4_group, fold=fold)
        chosen = replace(method_for(method, FORMATS[format], fold), **changes)
        with tempfile.TemporaryDirectory() as folder:
            started = time.process_time()
            calibrate(source, calibration, spec, Path(folder), args.device, chosen)
            seconds = time.process_time() - started
            hidden = run_model(model, development, Codes(Path(folder)).overlay)
        kl = reference.qualities(hidden)[0].kl
        print(f"| `{format}` | {variant} | {kl:.4f} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
