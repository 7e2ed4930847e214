"""Load a checkpoint on its first and last ranks, and print the report as JSON.

python -m quant_pipeline.serving.sglang_cpu.probe CAPABILITY --model-path FOLDER [SGLANG'S FLAGS]
"""

import gc
import importlib
import json
import os
import re
import sys
import tempfile
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import safe_open

from quant_pipeline.serving.sglang_cpu.probe import audit, gpu
from quant_pipeline.serving.sglang_cpu.probe.samples import samples
from quant_pipeline.serving.sglang_cpu.probe.tracing import Tracer

# These errors come from a stand-in, from the lack of a GPU or of trust, or from the machine.
NOT_THE_FILES = (
    r"triton-stub|_MockModule|'function'|ModuleNotFoundError|ImportError|_OpNamespace"
    r"|not compiled with CUDA|'(CUDA|CPU)' backend|trust_remote_code"
    r"|MemoryError|[Cc]an(no|')t allocate memory"
)


def prepare(capability: str) -> None:
    """Import SGLang once, for all the processes that are forked from this one."""
    # This keeps the platform plugin, with which SGLang serves on a CPU, from being chosen.
    os.environ["QUANT_PIPELINE_LOADER_PROBE"] = "1"
    gc.disable()
    major, minor = map(int, capability.split("."))
    gpu.pretend((major, minor))
    importlib.import_module(f"{__package__}.loading")
    importlib.import_module("sglang.srt.models.registry")
    gc.freeze()
    gc.enable()


def judge(flags: list[str]) -> dict[str, Any]:
    folder = Path(flags[flags.index("--model-path") + 1])
    tp = int(flags[flags.index("--tp-size") + 1]) if "--tp-size" in flags else 1
    stored = _files_by_tensor(folder)
    report: dict[str, Any] = {"faults": [], "samples": [], "used": []}
    for mtp in (False, True)[: 1 + _has_mtp_layer(folder, stored)]:
        for rank in sorted({0, tp - 1}):
            part = _in_a_child(flags, rank, mtp)
            if "skipped" in part:
                return part
            for key, found in part.items():
                report[key] += found
            if report["faults"]:
                return report | {"used": []}
    report["faults"] += audit.unused(stored, set(report.pop("used")))
    return report


def _files_by_tensor(folder: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for file in sorted(folder.glob("*.safetensors")):
        with safe_open(file, "numpy") as tensors:
            files |= dict.fromkeys(tensors.keys(), file)
    return files


def _has_mtp_layer(folder: Path, stored: Iterable[str]) -> bool:
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config") or config
    is_declared = any(value for key, value in text.items() if re.search("nextn|mtp", key))
    pattern = re.compile(rf"mtp|^model\.layers\.{text.get('num_hidden_layers')}\.")
    return is_declared and any(map(pattern.search, stored))


def _in_a_child(flags: list[str], rank: int, mtp: bool) -> dict[str, Any]:
    with tempfile.TemporaryFile("w+") as result:
        if not (child := os.fork()):
            try:
                json.dump(_load(flags, rank, mtp), result)
                result.flush()
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            return {"skipped": f"The probe's process ended with status {status}."}
        result.seek(0)
        return json.load(result)


def _load(flags: list[str], rank: int, mtp: bool) -> dict[str, Any]:
    from quant_pipeline.serving.sglang_cpu.probe.loading import load

    tracer = Tracer()
    try:
        model = load(flags, rank, mtp, tracer)
    except Exception as error:
        traceback.print_exc()
        frames = traceback.extract_tb(error.__traceback__)
        last = next((f for f in reversed(frames) if "/sglang/" in f.filename), frames[-1])
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}".rstrip(": ")
        cause += f" ({Path(last.filename).name}:{last.lineno})"
        if re.search(NOT_THE_FILES, cause) or "/sglang/kernels/" in last.filename:
            return {"skipped": f'The probe lacks something that this model needs: "{cause}".'}
        part = "the MTP layer" if mtp else "the model"
        return {"faults": [audit.fault("raised", part, f'It failed to load {part}: "{cause}".')]}
    if model is None:
        return {}
    faults = [*audit.unfilled(model, tracer, mtp), *audit.misread(model)]
    if faults:
        return {"faults": faults}
    return {"samples": list(samples(model, tracer)), "used": list(audit.used(model, tracer))}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["SGLANG_CACHE_DIR"] = cache
        prepare(sys.argv[1])
        print("\nprobe result:", json.dumps(judge(sys.argv[2:])), flush=True)
