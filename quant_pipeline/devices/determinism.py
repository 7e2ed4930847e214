"""Make a GPU sum in a fixed order, so that a resumed or repeated run gives the same bytes."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

# On CUDA these add with atomic instructions by default, in whichever order the threads arrive.
ATOMIC_SUMS = {
    *(torch.index_add, Tensor.index_add, Tensor.index_add_),
    *(torch.scatter_add, Tensor.scatter_add, Tensor.scatter_add_),
}


@contextmanager
def deterministic(device: torch.device) -> Iterator[None]:
    """Use torch's deterministic algorithms on a GPU. They are slower, so enclose only what varies.

    A backward pass must be enclosed together with its forward pass, which chooses the attention
    kernel for both.
    """
    if device.type != "cuda":
        yield
        return
    mode, settings = torch.get_deterministic_debug_mode(), torch.utils.deterministic
    # With "warn", attention would only warn and still vary.
    torch.set_deterministic_debug_mode("error")
    # Filling every new tensor with NaN would add a launch to most operators.
    fills, settings.fill_uninitialized_memory = settings.fill_uninitialized_memory, False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        settings.fill_uninitialized_memory = fills  # type: ignore[attr-defined]
