"""Compare time and peak memory for a block-FP8 source with those for its dequantized copy.

python -m benchmarks.quantized_source

The model is a random Qwen3-MoE of 160M parameters. The method is `rtn`, which needs the least
memory itself, so the cost of dequantizing is most visible.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.scaling import in_own_process

BUILD = """
import sys
from pathlib import Path
from tests.released_models import release
from tests.tiny_models import build_tiny_model

sizes = {"hidden_size": 1024, "head_dim": 128, "moe_intermediate_size": 768}
release(build_tiny_model("qwen3_moe", Path(sys.argv[1]), num_local_experts=32, **sizes))
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-c", BUILD, Path(folder, "source")], check=True)
        runs = (
            in_own_process(
                "--format", "fp8", "--method", "rtn", "--quantize", Path(folder, name), 4
            )
            for name in ("released", "decoded")
        )
        prequantized, dequantized = (json.loads(run.splitlines()[-1]) for run in runs)
    for what, value, plain in zip(
        ("CPU seconds", "Peak MB"), prequantized, dequantized, strict=True
    ):
        print(f"| {what} | {value:.0f} | {plain:.0f} | {value / plain:.2f} |")


if __name__ == "__main__":
    main()
