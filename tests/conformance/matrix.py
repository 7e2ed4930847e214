"""Every architecture, format, layout, seed and fault on the emulated vLLM. CI runs a part.

`python -m tests.conformance.matrix` prints the table in docs/engines.md, and fails on a surprise.
"""

import sys
import tempfile
from itertools import cycle, product
from pathlib import Path

from quant_pipeline.engines.contract import COMPRESSED_TENSORS, MODELOPT
from quant_pipeline.formats import ALL
from tests.conformance.emulation import emulate, quick_server
from tests.tiny_models import ARCHITECTURES

READ = [(f, COMPRESSED_TENSORS) for f in ALL] + [(f, MODELOPT) for f in ("fp8", "nvfp4", "mxfp8")]
FAULTS = ("scale doubled", "gate and up swapped", "fused member unquantized", "expert dropped")
EXTRAS = [
    ("llama", "fp8", {"kv_cache": "fp8"}),
    ("qwen3_moe", "nvfp4", {"kv_cache": "fp8", "layout": MODELOPT}),
    ("qwen3", "mxfp4", {"rotate": 32}),
    ("gemma3", "nvfp4", {"rotate": 32}),
    ("qwen3_5", "int4_awq", {"wider": "fp8"}),
    ("mixtral", "nvfp4", {"wider": "fp8", "layout": MODELOPT}),
]
GROUPS = {
    "Every architecture and layout, in the first five formats": [
        (name, format, {"layout": layout}) for name in ARCHITECTURES for format, layout in READ
    ],
    "FP8 caches, rotations and mixed plans": EXTRAS,
    "20 other seeds, dense and with experts": [
        (name, format, {"seed": seed})
        for name in ("qwen3", "qwen3_moe")
        for seed, format in zip(range(1, 21), cycle(ALL))
    ],
    **{
        fault.capitalize(): [
            (name, format, {"fault": fault})
            for name, format in product(("llama", "qwen3_moe")["expert" in fault :], ALL)
        ]
        for fault in FAULTS
    },
}


def shares_of_the_limit(engines, name):
    shares = [e[name]["distance"] / e[name]["distance_limit"] for e in engines if name in e]
    return f"{min(shares):.2f} to {max(shares):.2f}" if shares else "it crashes"


def main(*words):
    surprises = 0
    with quick_server("vllm") as launcher:
        for title, cases in GROUPS.items():
            if not all(word in title for word in words):
                continue
            engines = []
            for name, format, options in cases:
                with tempfile.TemporaryDirectory() as folder:
                    outcome = emulate(launcher, Path(folder), name, format, **options)
                engines.append(engine := outcome.facts["engines"]["vllm"])
                if engine["verdict"] != ("failed" if "fault" in options else "emulated"):
                    print("Surprise:", name, format, options, outcome.findings, file=sys.stderr)
                    surprises += 1
            failed = sum(engine["verdict"] == "failed" for engine in engines)
            shares = (
                shares_of_the_limit(engines, f"{n}_agreement") for n in ("server", "unrounded")
            )
            print(f"| {title} | {len(cases)} | {failed} | {' | '.join(shares)} |", flush=True)
    sys.exit(bool(surprises))


if __name__ == "__main__":
    main(*sys.argv[1:])
