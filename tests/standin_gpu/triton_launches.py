"""The Triton kernels of other libraries, which are computed on the CPU."""

import torch
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime.jit import JITFunction

from tests.standin_gpu.kernels import check_launch


def _cast_to_fp4(x, _size, **_):
    size = x.float().abs().clamp(max=6)
    step = 0.5 + 0.5 * (size >= 2) + (size >= 4)
    x.copy_((size / step).round() * step * x.sign())


# Torch versions of the libraries' kernels, which are far quicker than Triton's interpreter.
IN_TORCH = {"_cast_to_fp4_kernel": _cast_to_fp4}


def _launch(kernel, *args, grid, warmup, **options):
    check_launch(name := kernel.fn.__name__, *args, **options)
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        if name in IN_TORCH:
            IN_TORCH[name](*args, **options)
        else:  # Triton's interpreter runs any kernel, but slowly.
            from triton.runtime.interpreter import InterpretedFunction

            InterpretedFunction(kernel.fn).run(*args, grid=grid, warmup=warmup, **options)


def patches():
    yield JITFunction, "run", _launch
