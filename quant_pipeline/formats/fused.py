"""Run a torch function as one Triton kernel on a GPU.

A fused function has three parts. Its torch code is the reference, which runs on a CPU and which the
kernel is tested against. Its launcher, in a `launchers.py`, takes the same arguments and calls
`launch`. Its kernel is in the `triton_kernels.py` beside that, which is imported only on a GPU.
"""

import logging
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from quant_pipeline.errors import Unavailable

P = ParamSpec("P")
T = TypeVar("T")

# The launcher of each reference.
LAUNCHERS: dict[Callable[..., Any], Callable[..., Any]] = {}
# A fused multiply-add rounds once where the CPU rounds twice, which would change ties.
OPTIONS = {"enable_fp_fusion": False}
HOW_TO_BUILD = (
    "Install Triton, a C compiler and Python's headers, as with `apt-get install gcc python3-dev`."
)

# On the meta device, this operator stands for a launch, so that the estimator can price it.
OPERATOR = "quant_pipeline::kernel"
torch.library.define(OPERATOR, "(Tensor(a!)[] tensors, float operations, int steps) -> ()")
torch.library.impl(OPERATOR, "default", lambda *_: None)

logger = logging.getLogger(__name__)


class Launch(NamedTuple):
    # The kernel, as "module:function".
    kernel: str
    programs: tuple[int, ...]
    # For the estimator: the instructions of all threads together, and the length of the loop that
    # each program must run in order.
    instructions: float
    steps: int = 1
    warps: int = 4


EMPTY = Launch("quant_pipeline.formats.triton_kernels:empty_kernel", (1,), 0)


def fused(
    launcher: Callable[..., Any], covers: Callable[..., bool] = lambda *_, **__: True
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Use `launcher` if the first argument is on a GPU, and `covers` accepts the arguments."""

    def decorate(reference: Callable[P, T]) -> Callable[P, T]:
        LAUNCHERS[reference] = launcher

        @wraps(reference)
        def call(*args: Any, **kwargs: Any) -> T:
            is_fused = _has_kernels(args[0].device) and covers(*args, **kwargs)
            return (LAUNCHERS[reference] if is_fused else reference)(*args, **kwargs)

        return call

    return decorate


def launch(what: Launch, first: Tensor, *others: Any) -> None:
    if first.is_meta:
        return _count(what, first, *others)
    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device(first.get_device()):
        find_kernel(what.kernel)[what.programs](first, *others, num_warps=what.warps, **OPTIONS)
    return None


def _count(what: Launch, *arguments: Any) -> None:
    tensors = [one for one in arguments if isinstance(one, Tensor)]
    # A GPU's rate in FLOPs counts two for each instruction.
    torch.ops.quant_pipeline.kernel(tensors, 2.0 * what.instructions, what.steps)


@cache
def find_kernel(name: str) -> Any:
    module, function = name.split(":")
    return getattr(import_module(module), function)


def require_kernels(device: torch.device) -> None:
    """Refuse a GPU on which the kernels can't be built."""
    if device.type == "cuda" and (failure := _build_failure(device)):
        raise Unavailable(
            f"Calibration on a GPU needs Triton's kernels, which could not be built ({failure}).",
            HOW_TO_BUILD,
        )


def _has_kernels(device: torch.device) -> bool:
    return device.type == "meta" or (device.type == "cuda" and not _build_failure(device))


@cache
def _build_failure(device: torch.device) -> str | None:
    """Build and launch an empty kernel, and return the error if that fails.

    Triton needs a C compiler, `Python.h`, the driver's library and a writable cache.
    """
    tensor = torch.empty(1, device=device)
    try:
        launch(EMPTY, tensor)
    except Exception as error:
        failure = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        logger.warning(
            "Triton can't build kernels (%s), so rounding will be slow. %s", failure, HOW_TO_BUILD
        )
        return failure
    return None
