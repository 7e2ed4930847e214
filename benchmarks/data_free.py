"""Compare data-free `fp8_dynamic`, export and checks included, with llm-compressor's.

The peer is llm-compressor's `model_free_ptq`.

python -m benchmarks.data_free HuggingFaceTB/SmolLM2-1.7B-Instruct
"""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.peers.job import Job
from benchmarks.process import measure
from benchmarks.protocol import Protocol
from benchmarks.work import peers_python
from quant_pipeline.cli.main import LIBRARY_SETTINGS
from quant_pipeline.hub.fetch import fetch_model, resolve_model

FORMAT = "fp8_dynamic"


def ours(protocol: Protocol, folder: Path) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.scaling", "--format", FORMAT, "--method", "rtn"]
    whole = measure(
        [*command, "--quantize", protocol.model, "0"], protocol, folder, **LIBRARY_SETTINGS
    )
    seconds, _ = json.loads((folder / "stdout").read_text().splitlines()[-1])
    return whole | {"quantize_cpu_seconds": seconds}


def peer(protocol: Protocol, folder: Path) -> dict[str, float]:
    job = Job(protocol.model, "model_free", FORMAT, 128, None, "cpu", str(folder), [])
    (folder / "job.json").write_text(json.dumps(asdict(job)))
    command = [peers_python(), "-m", "benchmarks.peers.llm_compressor", str(folder / "job.json")]
    return measure(command, protocol, folder) | json.loads((folder / "facts.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    for model in parser.parse_args().models:
        protocol = Protocol(str(fetch_model(resolve_model(model))), "", "")
        with TemporaryDirectory() as first, TemporaryDirectory() as second:
            peer_usage, our_usage = peer(protocol, Path(first)), ours(protocol, Path(second))
        cells = (
            f"{our_usage[key]:.1f} / {peer_usage[key]:.1f} = {our_usage[key] / peer_usage[key]:.2f}"
            for key in ("quantize_cpu_seconds", "cpu_seconds", "peak_gigabytes")
        )
        print(f"| {model} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
