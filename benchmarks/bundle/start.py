"""Unpack the bundle into a temporary folder and run its checks. This needs only Python itself."""

import importlib.metadata
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

# What the machine must have, with the packages that these depend on.
NEEDS = """
aiohttp grpcio hf-xet jinja2 matplotlib ml-dtypes numba nvidia-ml-py pandas psutil pyarrow pytest
pyyaml regex requests rich safetensors scipy tabulate tokenizers torch tqdm triton typer xxhash
"""
OLDEST_TORCH = (2, 11)
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


def obstacle(python: str) -> str | None:
    """Return why this machine can't run a bundle that was made for that version of Python."""
    running = f"{sys.version_info.major}.{sys.version_info.minor}"
    if running != python:
        return (
            f"The bundle is for Python {python}, and this is {running}. "
            f"Make another with `make gpu-bundle GPU_PYTHON={running}`."
        )
    if missing := [name for name in NEEDS.split() if not installed(name)]:
        return f"The bundle needs packages that this Python lacks. Install {' '.join(missing)}."
    torch = importlib.metadata.version("torch")
    if tuple(map(int, torch.split(".")[:2])) < OLDEST_TORCH:
        return f"The bundle needs torch 2.11 or later, and this Python has {torch}."
    return None


def installed(name: str) -> bool:
    return any(importlib.metadata.distributions(name=name))


def main() -> int | str:
    started = time.time()
    with zipfile.ZipFile(sys.argv[0]) as bundle, tempfile.TemporaryDirectory() as scratch:
        if reason := obstacle(bundle.read("python-version").decode()):
            return reason
        folder = Path(scratch)
        bundle.extractall(folder)
        for wheel in (folder / "wheels").iterdir():
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder / "packages")
        path = [str(folder / "packages"), str(folder / "project"), os.environ.get("PYTHONPATH")]
        variables = OFFLINE | {
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            # Keep bytecode, because many processes import the same modules.
            "PYTHONDONTWRITEBYTECODE": "",
        }
        command = [sys.executable, "-P", "-m", "benchmarks.bundle.checks", f"--started={started}"]
        return subprocess.call([*command, *sys.argv[1:]], env=os.environ | variables)


if __name__ == "__main__":
    sys.exit(main())
