"""Triton's launches, which are held to its launcher's demands and then computed on the CPU."""

import os
import shutil

import torch
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime.jit import JITFunction

from tests.standin_gpu import ledger, operators, runtime
from tests.standin_gpu.memory import gpu_of, name_of, tensors_in


def _cast_to_fp4(x, _size, **_):
    size = x.float().abs().clamp(max=6)
    step = 0.5 + 0.5 * (size >= 2) + (size >= 4)
    x.copy_((size / step).round() * step * x.sign())


# Torch versions of the libraries' kernels, which are far quicker than Triton's interpreter.
IN_TORCH = {"_cast_to_fp4_kernel": _cast_to_fp4}


def _launch(kernel, *args, grid, warmup, **options):
    name, tensors = kernel.fn.__name__, [*tensors_in([*args, *options.values()])]
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        ledger.fault("Failed to find C compiler. Please specify via CC environment variable.")
    # Triton launches on the current device, wherever the tensors are.
    for gpu in {gpu_of(tensor) for tensor in tensors} - {runtime.number()}:
        ledger.fault(
            f"Pointer argument cannot be accessed from Triton: {name} was launched on "
            f"cuda:{runtime.number()}, and its tensor is on {name_of(gpu)}",
            ValueError,
        )
    operators.launch(runtime.number(), tensors, [])
    ledger.count(f"launches of {name}")
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        if name in IN_TORCH:
            IN_TORCH[name](*args, **options)
        else:  # Triton's interpreter runs any kernel, but slowly.
            from triton.runtime.interpreter import InterpretedFunction

            InterpretedFunction(kernel.fn).run(*args, grid=grid, warmup=warmup, **options)


def patches():
    yield JITFunction, "run", _launch
