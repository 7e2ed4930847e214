"""Torch's operators, counted instead of computed.

Tensors on a GPU are meta tensors. Those on the host are hollow: they have memory that is never
touched. Only small tensors that owe nothing to either, such as token ids, have values. Where the
code asks for a value that doesn't exist, it is told that all is well and that routing is even.
"""

import mmap
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from quant_pipeline.context import set_to
from quant_pipeline.estimator.ledger import Ledger
from quant_pipeline.estimator.recalling import Recall
from quant_pipeline.formats.repeats import recall

MOST_REAL_BYTES = 1 << 23
# The kernel may refuse a larger allocation, even one that is never touched.
MOST_ALLOCATED_BYTES = 1 << 28
# By operator: which of its tensors has the length of its sums as its last axis.
PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "_linear_pointwise": 0}
# Operations for an n x n matrix, in n cubed. They run at a fraction of a product's rate.
FACTORIZATIONS, FACTORIZATION_RATE = {"linalg_cholesky_ex": 1 / 3, "cholesky_inverse": 2 / 3}, 0.25
# These touch only some rows of their largest tensor.
READS_ROWS = {"index", "index_select", "gather", "embedding"}
WRITES_ROWS = {"index_add_", "index_put_", "_index_put_impl_"}
COPIES = {"copy_", "_to_copy"}
VIEWS = {"_unsafe_view", "lift_fresh", "_reshape_alias"}
# A backward pass of attention takes this many times the operations of the forward one.
ATTENTION_BACKWARD = 2.5


@contextmanager
def counting(ledger: Ledger, experts: int) -> Iterator[None]:
    with set_to(recall, Recall(ledger)), _FusedAttention(ledger), _Operators(ledger, experts):
        yield


class _Operators(TorchDispatchMode):
    def __init__(self, ledger: Ledger, experts: int) -> None:
        super().__init__()
        self.ledger, self.experts, self.last = ledger, experts, ""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (name, is_view, is_mutable) = kwargs or {}, _nature(func)
        if is_view:
            return func(*args, **kwargs)
        tensors = _tensors([*args, *kwargs.values()])
        if name == "is_pinned":
            return bool((storage := self.ledger.storage_of(args[0])) and storage.is_pinned)
        has_values = all(map(self._has_values, tensors))
        if name in ("_local_scalar_dense", "equal", "allclose"):
            return func(*args, **kwargs) if has_values else self._assumed(name, args[0])
        self.last = name
        on_gpu = any(one.is_meta for one in tensors)
        if on_gpu and name not in COPIES | READS_ROWS | WRITES_ROWS:
            _refuse_two_devices(func, tensors)
        device = torch.device(kwargs.get("device") or ("meta" if on_gpu else "cpu"))
        pinned = bool(kwargs.get("pin_memory"))
        is_real = has_values and device.type == "cpu" and not pinned
        if is_real and (is_mutable or name == "nonzero" or _is_small(func, args, kwargs, tensors)):
            result, is_hollow = func(*args, **kwargs), False
        elif is_mutable:
            result, is_hollow = kwargs.get("out", args[0]) if func._schema.returns else None, True
        elif name == "nonzero":
            result, is_hollow = self._evenly_routed(args[0])
        else:
            result, is_hollow = _hollow(_outline(func, args, kwargs), device), True
        made = _tensors([result])
        for tensor in () if is_mutable else made:
            self.ledger.allocated(tensor, is_hollow, pinned)
        if not name.startswith(("empty", "new_empty")):
            self._spend(name, tensors, made)
        return result

    def _has_values(self, tensor: Tensor) -> bool:
        storage = None if tensor.is_meta else self.ledger.storage_of(tensor)
        return not tensor.is_meta and not (storage and storage.is_hollow)

    def _assumed(self, name: str, tensor: Tensor) -> Any:
        if name != "_local_scalar_dense":
            return True
        if tensor.dtype == torch.bool:  # All are finite, and none has failed.
            return self.last == "all"
        return 1.0 if tensor.is_floating_point() else 0

    def _evenly_routed(self, mask: Tensor) -> tuple[Tensor, bool]:
        """Every expert is chosen, by an equal share of the tokens."""
        if mask.shape == (self.experts,):
            return torch.arange(self.experts)[:, None], False
        shape = max(1, mask.numel() // self.experts), mask.ndim
        return torch.empty(shape, dtype=torch.long, device=mask.device), True

    def _spend(self, name: str, tensors: list[Tensor], made: list[Tensor]) -> None:
        ledger, machine = self.ledger, self.ledger.machine
        if name in COPIES and (source := tensors[-1]).is_meta != made[0].is_meta:
            host = ledger.storage_of(made[0] if source.is_meta else source)
            rate = machine.pinned if host and host.is_pinned else machine.pageable
            size = made[0].nbytes
            return ledger.spend("copies", machine.launch_seconds + size / rate, copied=size)
        touched = [*tensors, *made] if name != "copy_" else tensors
        touched = (
            made * 2 if name in READS_ROWS else tensors[-1:] * 3 if name in WRITES_ROWS else touched
        )
        traffic = sum(min(one.nbytes, one.untyped_storage().nbytes()) for one in touched)
        if machine.is_gpu and not any(one.is_meta for one in touched):
            return ledger.spend("copies", traffic / machine.host_elementwise)
        operations, rate = 0.0, machine.float32
        if name in PRODUCTS:
            operand = tensors[PRODUCTS[name]]
            operations = 2 * made[0].numel() * operand.shape[-1]
            rate = rate if operand.dtype == torch.float32 else machine.bfloat16
        elif name in FACTORIZATIONS:
            operations = FACTORIZATIONS[name] * made[0].numel() * made[0].shape[-1]
            rate *= FACTORIZATION_RATE
        seconds, part = max(
            (operations / rate, "products"),
            (traffic / machine.elementwise, "elementwise"),
            (machine.launch_seconds, "launches"),
        )
        return ledger.spend(part, seconds, operations)


@cache
def _nature(func: Any) -> tuple[str, bool, bool]:
    name = func.overloadpacket.__name__
    is_view = func.is_view or name in VIEWS or torch.Tag.inplace_view in func.tags
    return name, is_view, func._schema.is_mutable


def _tensors(values: Any) -> list[Tensor]:
    nested = (one if isinstance(one, list | tuple) else [one] for one in values)
    return [one for some in nested for one in some if isinstance(one, Tensor)]


def _refuse_two_devices(func: Any, tensors: list[Tensor]) -> None:
    """As CUDA would, so that a test without a GPU finds a tensor that was left behind."""
    if any(one.ndim and not one.is_meta for one in tensors):
        raise RuntimeError(f"{func} was given tensors on two devices.")


def _is_small(func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> bool:
    """Floats out of nothing are about to hold weights or statistics, so they are hollow too."""
    made = _tensors([_outline(func, args, kwargs)])
    return all(
        one.nbytes <= MOST_REAL_BYTES and (tensors or not one.is_floating_point()) for one in made
    )


_outlines: dict[Any, Any] = {}


def _outline(func: Any, args: Any, kwargs: Any) -> Any:
    """The result, in meta tensors. Remembered, as many of torch's shape rules are slow Python."""
    key = func, _mapped(args, _describe), _mapped([*kwargs.items()], _describe)
    if key not in _outlines:
        options = {name: _mapped(one, _as_meta) for name, one in kwargs.items()}
        options |= {
            name: one for name, one in (("device", "meta"), ("pin_memory", None)) if name in options
        }
        _outlines[key] = func(*_mapped(args, _as_meta), **options)
    return _outlines[key]


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    is_nested = isinstance(value, list | tuple)
    return tuple(_mapped(one, change) for one in value) if is_nested else change(value)


def _describe(value: Any) -> Any:
    return (
        (value.shape, value.stride(), value.dtype)
        if isinstance(value, Tensor)
        else (type(value), value)
    )


def _as_meta(value: Any) -> Any:
    return _hollow(value, torch.device("meta"))


def _hollow(like: Any, device: torch.device) -> Any:
    if not isinstance(like, Tensor):
        return (
            tuple(_hollow(one, device) for one in like) if isinstance(like, list | tuple) else like
        )
    if device.type == "meta" or like.nbytes <= MOST_ALLOCATED_BYTES:
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
    unwritable = mmap.mmap(-1, like.nbytes, mmap.MAP_PRIVATE, mmap.PROT_READ)
    with warnings.catch_warnings(action="ignore"):
        return torch.frombuffer(unwritable, dtype=like.dtype).as_strided(like.shape, like.stride())


class _FusedAttention(TorchFunctionMode):
    """On the meta device, torch would build the matrix of scores, which no real kernel does."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self.ledger = ledger

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.scaled_dot_product_attention:
            return func(*args, **(kwargs or {}))
        (query, keys, values, *_), machine = args, self.ledger.machine
        # A product for the scores and one for the values, of which causal attention skips half.
        operations = (
            query.shape[:-1].numel() * keys.shape[-2] * (query.shape[-1] + values.shape[-1])
        )
        operations *= 1 + ATTENTION_BACKWARD * query.requires_grad
        rate = machine.float32 if query.dtype == torch.float32 else machine.bfloat16
        self.ledger.spend("products", operations / rate, operations)
        # Anything of the right shape, that a gradient can pass through.
        return (query[..., :1] + keys.mean() + values.mean()).repeat(1, 1, 1, values.shape[-1])
