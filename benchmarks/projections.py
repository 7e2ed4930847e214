"""Print the estimator's projections for well-known models, as docs/large-models.md shows them.

python -m benchmarks.projections [--only MODEL] [--write-docs]

The figures are those of `quant-pipeline plan --calibrate-on`, whose rehearsal is left out.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.gpu.models import LARGE, write_config
from benchmarks.process import ROOT
from benchmarks.table import write_into
from quant_pipeline.planning.feasibility import assess
from quant_pipeline.preflight.estimates import estimate
from quant_pipeline.preflight.estimator.machines import parse_machine
from quant_pipeline.preflight.needs import Needs
from quant_pipeline.schema.request import Request

# Whatever is not stated is transformers' default, which is DeepSeek-V3's and DeepSeek-V4-Flash's.
CONFIGS: dict[str, dict[str, Any]] = {
    "Llama-3.1-8B": LARGE["Llama 8B"] | {"num_hidden_layers": 32},
    "Llama-3.1-70B": LARGE["Llama 70B"] | {"num_hidden_layers": 80},
    "Qwen3-235B-A22B": LARGE["Qwen3 235B"] | {"num_hidden_layers": 94},
    "DeepSeek-V3": {"model_type": "deepseek_v3", "dtype": "bfloat16"},
    "DeepSeek-V4-Pro": {
        "model_type": "deepseek_v4",
        "dtype": "bfloat16",
        "num_hidden_layers": 61,
        "hidden_size": 7168,
        "moe_intermediate_size": 3072,
        "n_routed_experts": 384,
        "num_attention_heads": 128,
        "q_lora_rank": 1536,
        "o_groups": 16,
        "index_topk": 1024,
    },
}
SERVED = {"engine": ["vllm"]}
# Each row's model, machine and options.
ROWS: list[tuple[str, str, dict[str, Any]]] = [
    ("Llama-3.1-8B", "h100", {"method": "gptq"}),
    ("Llama-3.1-8B", "h100", {}),
    ("Llama-3.1-8B", "h100", {"method": "max"}),
    ("Llama-3.1-8B", "rtx4090", {}),
    ("Llama-3.1-70B", "h100", {}),
    ("Llama-3.1-70B", "8xh100", {}),
    ("Qwen3-235B-A22B", "h100", SERVED),
    ("DeepSeek-V3", "h100", SERVED),
    ("DeepSeek-V3", "h100", SERVED | {"method": "max"}),
    ("DeepSeek-V3", "8xh100", SERVED | {"method": "gptq", "samples": 512, "length": 4096}),
    ("DeepSeek-V4-Pro", "h100", SERVED),
]
DEFAULTS = {"format": "nvfp4", "samples": 256, "length": 2048, "calibration": ["text.jsonl"]}
HEADER = """\
| Model | On | Options | Peak on a GPU, GB | Calibration, min | Whole run, min | Export, GB | \
Disk, GB |
|---|---|---|---|---|---|---|---|"""


def project_row(model: str, machine: str, options: dict[str, Any], folder: Path) -> str:
    request = Request(model=model, revision="", device="cpu", **DEFAULTS | options)
    facts = assess(request, write_config(CONFIGS[model], folder)).facts
    projection = Needs(facts, folder, rented := parse_machine(machine)).projection(request)
    assert projection, f"{model} could not be estimated."
    sizes = estimate(request, facts, host_memory=rented.count * rented.host_memory)
    flags = " ".join(f"--{key} {value}" for key, value in options.items() if key not in SERVED)
    figures = (
        projection.peak_bytes / 1e9,
        projection.costs["calibration"].seconds / 60,
        projection.seconds / 60,
        sizes.bytes / 1e9,
        sizes.disk_bytes / 1e9,
    )
    cells = (f"{figure:.1f}" if figure < 10 else f"{figure:,.0f}" for figure in figures)
    return f"| {model} | `{machine}` | {flags and f'`{flags}` '}| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--only", choices=CONFIGS, help="Project one model.")
    choice.add_argument("--write-docs", action="store_true", help="Rewrite the docs' table.")
    args = parser.parse_args()
    print(*(lines := [HEADER]))
    with tempfile.TemporaryDirectory() as folder:
        for model, machine, options in ROWS:
            if args.only in (None, model):
                lines.append(project_row(model, machine, options, Path(folder)))
                print(lines[-1], flush=True)
    if args.write_docs:
        write_into(ROOT / "docs/large-models.md", "projections", "\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
