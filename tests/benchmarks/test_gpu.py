"""The GPU benchmark, at a small size on the CPU and with none of the project's other libraries."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu import agreement
from quant_pipeline.formats.fused import LAUNCHERS

ROOT = Path(__file__).parents[2]
ABSENT = (
    "accelerate compressed_tensors dagster datasets matplotlib ml_dtypes modelopt numba PIL psutil "
    "pyarrow pydantic pynvml s3fs scipy sqlalchemy upath"
)
BARE = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({ABSENT!r}.split()))
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""


@pytest.mark.slow
def test_it_runs_on_torch_and_transformers_alone():
    if not (triton := ROOT / ".venv-triton").exists():
        pytest.skip("`make test-slow` installs Triton")
    variables = {"PYTHONPATH": f"{ROOT}{os.pathsep}{triton}", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", BARE, "--device", "cpu"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"ok   Triton's {function.__name__}," in done.stdout for function in LAUNCHERS)
    assert "| small experts | `best` |" in done.stdout


def test_a_wrong_hessian_fails_its_check(tmp_path, monkeypatch):
    def in_half_precision(upper, x):
        upper += x.T @ x

    monkeypatch.setattr(agreement, "accumulate_hessian", in_half_precision)
    name, difference, limit = next(agreement.checks("cpu", tmp_path))
    assert name == "Hessian" and difference > limit
