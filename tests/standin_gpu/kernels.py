"""Our Triton kernels. Each launcher runs and is checked, and its reference computes the result.

Triton need not be installed. benchmarks/gpu/kernels.py holds the kernels to their references.
"""

import os
import shutil
from collections import defaultdict
from functools import cache, partial

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.standin_gpu import ledger, operators, runtime
from tests.standin_gpu.memory import gpu_of, name_of, tensors_in


def check_launch(name, *args, **options):
    """Count a launch, and hold it to the demands of Triton's launcher."""
    tensors = [*tensors_in([*args, *options.values()])]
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


def _find_kernel(name):
    """Return a kernel that takes any grid, and only checks its launch."""
    return defaultdict(lambda: partial(check_launch, name.partition(":")[2]))


class _Twins:
    def __init__(self, launchers):
        self.launchers = launchers

    def __setitem__(self, reference, launcher):
        self.launchers[reference] = launcher

    def __getitem__(self, reference):
        return partial(_twin, reference, self.launchers[reference])


def _twin(reference, launcher, first, *args, **kwargs):
    result = launcher(first, *args, **kwargs)
    if not first.is_meta:
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            values = reference(first, *args, **kwargs)
            if result is not None:
                result.copy_(values)
    return result


def patches():
    from quant_pipeline.formats import fused

    yield fused, "find_kernel", _find_kernel
    yield fused, "LAUNCHERS", _Twins(fused.LAUNCHERS)
    # Each machine finds out for itself whether it can build kernels.
    yield fused, "_build_failure", cache(fused._build_failure.__wrapped__)
