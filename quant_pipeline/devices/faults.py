"""Tell a machine's transient faults from a bad request, by the text of the error."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from quant_pipeline.errors import Refusal, Unavailable

# Under a limit on address space, starting threads and mapping shared libraries fail first.
OUT_OF_MEMORY = (
    r"out of memory|MemoryError|allocate memory|STATUS_ALLOC_FAILED|bad_alloc"
    r"|can't start new thread|failed to map segment|Free memory on device"
)
# A faulty GPU, a missing compiler or a full disk. CUDA's "device-side assert" is excluded, because
# bad input causes it.
BROKEN = (
    r"CUDA error(?!: device-side assert)|CUDA driver|CU(BLAS|DNN|SOLVER)_STATUS|NCCL error"
    r"|Triton Error|triton\.\w+\.errors|PTXASError|Failed to find C compiler|CalledProcessError"
    r"|No space left"
)


def describe(error: BaseException) -> str:
    """The error's type and message, on one line."""
    kind = f"{type(error).__module__}.{type(error).__name__}".removeprefix("builtins.")
    return f"{kind}: {' '.join(str(error).split())}"


def is_out_of_memory(message: str) -> bool:
    return re.search(OUT_OF_MEMORY, message) is not None


def machine_fault(message: str) -> Unavailable | None:
    """Return an `Unavailable` error if the message shows a fault of the machine, or else None."""
    if is_out_of_memory(message):
        return Unavailable(
            f"The machine ran out of memory ({message[:200]}).",
            "Free some, or raise the limit of `ulimit -v` or the container, and run again.",
        )
    if re.search(BROKEN, message):
        return Unavailable(
            f"This machine failed, through no fault of the request ({message[:500]}).",
            "Repair the machine or use another, and run again. Finished work is kept.",
        )
    return None


@contextmanager
def explain_machine_faults() -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        if fault := machine_fault(describe(error)):
            raise fault from error
        raise
