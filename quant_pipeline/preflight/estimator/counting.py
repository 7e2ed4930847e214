"""Count the cost of torch's operators instead of computing their results.

GPU tensors are simulated by meta tensors. Host tensors are "hollow": their memory is allocated but
never touched. Only small tensors that depend on neither kind, such as token ids, have real values.
Code that reads a missing value is told that every check passed and that routing is even.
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

from quant_pipeline.formats.repeats import recall
from quant_pipeline.preflight.estimator.ledger import Ledger
from quant_pipeline.preflight.estimator.recalling import Recall
from quant_pipeline.process.context import set_to

MAX_REAL_BYTES = 1 << 23
# The kernel may refuse a larger allocation, even one that is never touched.
MAX_ALLOCATED_BYTES = 1 << 28
# For each matrix product, the index of the operand whose last axis is the contracted one.
PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "_linear_pointwise": 0}
# The FLOPs to factorize an n x n matrix, in units of n cubed, and the speed of a factorization
# relative to a matrix product.
FACTORIZATIONS, FACTORIZATION_RATE = {"linalg_cholesky_ex": 1 / 3, "cholesky_inverse": 2 / 3}, 0.25
# These operators touch only some rows of their largest tensor.
READS_ROWS = {"index", "index_select", "gather", "embedding"}
WRITES_ROWS = {"index_add_", "index_put_", "_index_put_impl_"}
COPIES = {"copy_", "_to_copy"}
VIEWS = {"_unsafe_view", "lift_fresh", "_reshape_alias"}
# The FLOPs of attention's backward pass, relative to those of its forward pass.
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
        kwargs, (name, is_view, is_mutable) = kwargs or {}, _operator_traits(func)
        if is_view:
            return func(*args, **kwargs)
        tensors = _tensors([*args, *kwargs.values()])
        if name == "is_pinned":
            return bool((storage := self.ledger.storage_of(args[0])) and storage.is_pinned)
        has_values = all(map(self._has_values, tensors))
        if name in ("_local_scalar_dense", "equal", "allclose"):
            return func(*args, **kwargs) if has_values else self._assumed(name, args[0])
        self.last = name
        on_gpu = any(item.is_meta for item in tensors)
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
            result, is_hollow = _hollow(_meta_result(func, args, kwargs), device), True
        outputs = _tensors([result])
        for tensor in () if is_mutable else outputs:
            self.ledger.allocated(tensor, is_hollow, pinned)
        if not name.startswith(("empty", "new_empty")):
            self._spend(name, tensors, outputs)
        return result

    def _has_values(self, tensor: Tensor) -> bool:
        storage = None if tensor.is_meta else self.ledger.storage_of(tensor)
        return not tensor.is_meta and not (storage and storage.is_hollow)

    def _assumed(self, name: str, tensor: Tensor) -> Any:
        """Return the value to assume when code reads a scalar from a tensor that has none."""
        if name != "_local_scalar_dense":
            return True
        # Assume that `all()` checks, such as for finiteness, pass and that others find nothing.
        if tensor.dtype == torch.bool:
            return self.last == "all"
        return 1.0 if tensor.is_floating_point() else 0

    def _evenly_routed(self, mask: Tensor) -> tuple[Tensor, bool]:
        """Simulate `nonzero` on a routing mask, sharing the tokens equally among the experts."""
        if mask.shape == (self.experts,):
            return torch.arange(self.experts)[:, None], False
        shape = max(1, mask.numel() // self.experts), mask.ndim
        return torch.empty(shape, dtype=torch.long, device=mask.device), True

    def _spend(self, name: str, tensors: list[Tensor], outputs: list[Tensor]) -> None:
        ledger, machine = self.ledger, self.ledger.machine
        if name in COPIES and (source := tensors[-1]).is_meta != outputs[0].is_meta:
            host = ledger.storage_of(outputs[0] if source.is_meta else source)
            rate = machine.pinned if host and host.is_pinned else machine.pageable
            size = outputs[0].nbytes
            return ledger.spend("copies", machine.launch_seconds + size / rate, copied=size)
        touched = [*tensors, *outputs] if name != "copy_" else tensors
        touched = (
            outputs * 2
            if name in READS_ROWS
            else tensors[-1:] * 3
            if name in WRITES_ROWS
            else touched
        )
        traffic = sum(min(item.nbytes, item.untyped_storage().nbytes()) for item in touched)
        if machine.is_gpu and not any(item.is_meta for item in touched):
            return ledger.spend("copies", traffic / machine.host_elementwise)
        operations, rate = 0.0, machine.float32
        if name in PRODUCTS:
            operand = tensors[PRODUCTS[name]]
            operations = 2 * outputs[0].numel() * operand.shape[-1]
            rate = rate if operand.dtype == torch.float32 else machine.bfloat16
        elif name in FACTORIZATIONS:
            operations = FACTORIZATIONS[name] * outputs[0].numel() * outputs[0].shape[-1]
            rate *= FACTORIZATION_RATE
        seconds, part = max(
            (operations / rate, "products"),
            (traffic / machine.elementwise, "elementwise"),
            (machine.launch_seconds, "launches"),
        )
        return ledger.spend(part, seconds, operations)


@cache
def _operator_traits(func: Any) -> tuple[str, bool, bool]:
    name = func.overloadpacket.__name__
    is_view = func.is_view or name in VIEWS or torch.Tag.inplace_view in func.tags
    return name, is_view, func._schema.is_mutable


def _tensors(values: Any) -> list[Tensor]:
    nested = (item if isinstance(item, list | tuple) else [item] for item in values)
    return [item for some in nested for item in some if isinstance(item, Tensor)]


def _refuse_two_devices(func: Any, tensors: list[Tensor]) -> None:
    """Reject mixed devices as CUDA would, so that tests without a GPU find misplaced tensors."""
    if any(item.ndim and not item.is_meta for item in tensors):
        raise RuntimeError(f"{func} was given tensors on two devices.")


def _is_small(func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> bool:
    """Whether the result is small enough to compute for real.

    Float tensors created from no input will hold weights or statistics, so they are always hollow.
    """
    outputs = _tensors([_meta_result(func, args, kwargs)])
    return all(
        item.nbytes <= MAX_REAL_BYTES and (tensors or not item.is_floating_point())
        for item in outputs
    )


_meta_results: dict[Any, Any] = {}


def _meta_result(func: Any, args: Any, kwargs: Any) -> Any:
    """Return the result as meta tensors. It is cached, as many of torch's shape rules are slow."""
    key = func, _mapped(args, _describe), _mapped([*kwargs.items()], _describe)
    if key not in _meta_results:
        options = {name: _mapped(item, _as_meta) for name, item in kwargs.items()}
        options |= {
            name: item
            for name, item in (("device", "meta"), ("pin_memory", None))
            if name in options
        }
        _meta_results[key] = func(*_mapped(args, _as_meta), **options)
    return _meta_results[key]


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    is_nested = isinstance(value, list | tuple)
    return tuple(_mapped(item, change) for item in value) if is_nested else change(value)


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
            tuple(_hollow(item, device) for item in like)
            if isinstance(like, list | tuple)
            else like
        )
    if device.type == "meta" or like.nbytes <= MAX_ALLOCATED_BYTES:
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
    unwritable = mmap.mmap(-1, like.nbytes, mmap.MAP_PRIVATE, mmap.PROT_READ)
    with warnings.catch_warnings(action="ignore"):
        return torch.frombuffer(unwritable, dtype=like.dtype).as_strided(like.shape, like.stride())


class _FusedAttention(TorchFunctionMode):
    """Counts attention as one fused kernel. The meta device would build the whole score matrix."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self.ledger = ledger

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.scaled_dot_product_attention:
            return func(*args, **(kwargs or {}))
        (query, keys, values, *_), machine = args, self.ledger.machine
        # There is one product for the scores and one for the values, and causal masking skips half.
        operations = (
            query.shape[:-1].numel() * keys.shape[-2] * (query.shape[-1] + values.shape[-1])
        )
        operations *= 1 + ATTENTION_BACKWARD * query.requires_grad
        rate = machine.float32 if query.dtype == torch.float32 else machine.bfloat16
        self.ledger.spend("products", operations / rate, operations)
        # Return any differentiable tensor of the right shape.
        return (query[..., :1] + keys.mean() + values.mean()).repeat(1, 1, 1, values.shape[-1])
