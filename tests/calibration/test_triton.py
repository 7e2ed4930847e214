"""The GPU kernel, run on the CPU by Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from quant_pipeline.calibration.gptq import quantize_block
from quant_pipeline.formats.scheme import E2M1, E4M3, INT4

ROOT = Path(__file__).parents[2]


def compare_with_the_torch_loop():
    from quant_pipeline.calibration.column_kernel_triton import quantize_block_with_triton

    generator = torch.Generator().manual_seed(0)
    # Quarters keep the arithmetic exact, and put many values on ties of either sign.
    weight = torch.randint(-30, 30, (2, 12, 40), generator=generator) / 4
    feedback = torch.randint(-1, 2, (2, 12, 12), generator=generator) / 2
    for element in (E2M1, E4M3, INT4):
        arguments = (weight, torch.full_like(weight, 0.5), feedback, element)
        expected = quantize_block(weight.clone(), *arguments)
        assert torch.equal(quantize_block_with_triton(weight.clone(), *arguments), expected)


@pytest.mark.slow
def test_the_kernel_rounds_as_the_torch_loop_does():
    triton = ROOT / ".venv-triton"
    if not triton.exists():
        pytest.skip("`make test-slow` installs Triton")
    code = "from tests.calibration.test_triton import *; compare_with_the_torch_loop()"
    variables = {"TRITON_INTERPRET": "1", "PYTHONPATH": f"{ROOT}{os.pathsep}{triton}"}
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
