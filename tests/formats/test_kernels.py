"""Every Triton kernel compiles for real GPUs. tests/benchmarks/test_gpu.py checks their results."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CAPABILITIES = (80, 90, 100)


def kernels_in_the_source():
    """Return the names of the `triton.jit` functions that no other one calls."""
    texts = (file.read_text() for file in (ROOT / "quant_pipeline").rglob("*.py"))
    functions = [
        node
        for text in texts
        if "triton.jit" in text
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.FunctionDef)
        and any("triton.jit" in ast.unparse(decorator) for decorator in node.decorator_list)
    ]
    calls = (node for one in functions for node in ast.walk(one) if isinstance(node, ast.Call))
    return {one.name for one in functions} - {ast.unparse(call.func) for call in calls}


@pytest.mark.slow
def test_every_kernel_compiles_with_exact_arithmetic_and_no_spills():
    if not (triton := ROOT / ".venv-triton").exists():
        pytest.skip("`make test-slow` installs Triton")
    command = [sys.executable, "-m", "tests.formats.compile_kernels", *map(str, CAPABILITIES)]
    variables = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{triton}"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    *compiled, planted = map(json.loads, done.stdout.splitlines())
    assert {(one["kernel"], one["capability"]) for one in compiled} == {
        (kernel, capability) for kernel in kernels_in_the_source() for capability in CAPABILITIES
    }
    assert [one for one in compiled if one["spilled_bytes"] or one["inexact"]] == []
    assert planted["spilled_bytes"] and planted["inexact"]
