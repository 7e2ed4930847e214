"""Keep the values of small index tensors, which decide how much work later operators do.

A meta tensor has no memory, so its values are kept in a copy on the host. Code can then sort tokens
by expert, read the counts, and take the same branches that it would take on a GPU.
"""

import mmap
import warnings
from typing import Any

import torch
from torch import Tensor

from quant_pipeline.preflight.estimator.ledger import Ledger

INDEX_TYPES = {torch.int64, torch.int32, torch.int16, torch.bool}
MAX_INDICES, MAX_REAL_BYTES = 1 << 20, 1 << 23
# The fractions of its multiples are evenly spread, however few of them are taken.
GOLDEN_RATIO = (1 + 5**0.5) / 2


def holds_indices(tensor: Tensor) -> bool:
    return tensor.dtype in INDEX_TYPES and tensor.numel() <= MAX_INDICES


def is_known(ledger: Ledger, tensor: Tensor) -> bool:
    storage = ledger.storage_of(tensor)
    return not storage.is_hollow if storage else not tensor.is_meta


def values_of(ledger: Ledger, value: Any) -> Any:
    """Return a host tensor that shares a known tensor's values. Anything else is returned as is."""
    if not isinstance(value, Tensor) or not value.is_meta:
        return value
    storage = ledger.storage_of(value)
    assert storage and storage.values is not None
    place = int(value.storage_offset()), value.shape, value.stride()
    return torch.empty(0, dtype=value.dtype).set_(storage.values, *place)


def assume(ledger: Ledger, tensor: Tensor, values: Tensor) -> None:
    """Give values to a tensor that the ledger knows of. The rest of its storage becomes zeros."""
    storage = ledger.storage_of(tensor)
    assert storage
    if not tensor.is_meta and tensor.untyped_storage().nbytes() > MAX_REAL_BYTES:
        return  # It is `untouched`, and can't be written.
    if tensor.is_meta:
        storage.values = torch.UntypedStorage(tensor.untyped_storage().nbytes())
    storage.is_hollow = False
    host = values_of(ledger, tensor)
    host.untyped_storage().fill_(0)
    host.data.copy_(values)  # Autograd may have saved the tensor, and must not see it change.


def assumed_loads(choices: int, experts: int) -> Tensor:
    """Share the router's choices among the experts, from half the mean load to 1.5 times that.

    Equal loads would hide the cost of padding. The busy experts are spread over all ranks.
    """
    shares = 0.5 + (torch.arange(experts, dtype=torch.float64) * GOLDEN_RATIO) % 1
    ends = (shares.cumsum(0) * (choices / shares.sum())).round().long()
    return ends.diff(prepend=ends.new_zeros(1))


def untouched(size: int, dtype: torch.dtype) -> Tensor:
    """Return `size` bytes that can't be written, and so take no real memory however many."""
    unwritable = mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)
    with warnings.catch_warnings(action="ignore"):
        return torch.frombuffer(unwritable, dtype=dtype)


def forget(ledger: Ledger, tensor: Tensor) -> None:
    if storage := ledger.storage_of(tensor):
        storage.is_hollow, storage.values = True, None
