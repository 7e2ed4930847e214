"""Let SGLang's LoRA layers run without a GPU, whose driver alone can pin memory."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def unpinned(make: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(make)
    def without_pinning(*args: Any, pin_memory: bool = False, **options: Any) -> torch.Tensor:
        return make(*args, **options)

    return without_pinning


torch.tensor, torch.zeros = unpinned(torch.tensor), unpinned(torch.zeros)  # type: ignore[assignment]
torch.Tensor.pin_memory = lambda tensor: tensor  # type: ignore[method-assign, assignment, misc]
