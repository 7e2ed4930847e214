"""Count the cost of torch's operators instead of computing their results.

GPU tensors are simulated by meta tensors. Host tensors are "hollow": their memory is allocated but
never touched. Only small tensors that depend on neither kind, such as token ids and the assumed
routing, have real values. Code that reads a missing value is told that every check passed.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from quant_pipeline.formats.repeats import recall
from quant_pipeline.preflight.estimator.ledger import Ledger
from quant_pipeline.preflight.estimator.prices import (
    COPIES,
    READS_ROWS,
    WRITES_ROWS,
    Operator,
    charge,
    operator_of,
    tensors_in,
)
from quant_pipeline.preflight.estimator.recalling import Recall
from quant_pipeline.preflight.estimator.values import (
    INDEX_TYPES,
    MAX_REAL_BYTES,
    assume,
    assumed_loads,
    forget,
    holds_indices,
    is_known,
    untouched,
    values_of,
)
from quant_pipeline.process.context import set_to

# The shapes of these operators' results depend on values.
SIZED_BY_VALUES = {"nonzero", "masked_select", "bincount", "repeat_interleave"}
SIZED_BY_VALUES |= {"_unique2", "unique_consecutive"}
# The FLOPs of attention's backward pass, relative to those of its forward pass.
ATTENTION_BACKWARD = 2.5


@contextmanager
def counting(ledger: Ledger, experts: int) -> Iterator[None]:
    """Count the block's operators. A tensor in a reference cycle counts as never being freed.

    A real run collects such garbage only rarely, and at times that would make the estimate vary.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with set_to(recall, Recall(ledger)), _FusedAttention(ledger), _Operators(ledger, experts):
            yield
    finally:
        if was_collecting:
            gc.enable()


class _Operators(TorchDispatchMode):
    def __init__(self, ledger: Ledger, experts: int) -> None:
        super().__init__()
        self.ledger, self.experts, self.last = ledger, experts, ""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled here, and torch's guard would slow every operator.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operator, ledger = kwargs or {}, operator_of(func), self.ledger
        ledger.issue()
        if operator.is_view:
            return func(*args, **kwargs)
        if operator.name == "is_pinned":
            return bool((storage := ledger.storage_of(args[0])) and storage.is_pinned)
        result = self._result(operator, args, kwargs)
        if not operator.only_allocates:
            charge(ledger, operator, args, kwargs, result)
        return result

    def _result(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        func, name, ledger = operator.func, operator.name, self.ledger
        tensors = tensors_in([*args, *kwargs.values()])
        known = all(is_known(ledger, tensor) for tensor in tensors)
        if name in ("_local_scalar_dense", "equal", "allclose"):
            return self._computed(operator, args, kwargs) if known else self._assumed(name, args[0])
        self.last = name
        on_gpu = any(item.is_meta for item in tensors)
        if on_gpu and name not in COPIES | READS_ROWS | WRITES_ROWS:
            _refuse_two_devices(func, tensors)
        if operator.is_mutable:
            return self._mutated(operator, args, kwargs, known)
        device = torch.device(kwargs.get("device") or ("meta" if on_gpu else "cpu"))
        pinned = bool(kwargs.get("pin_memory"))
        if name == "index":
            args = args[0], [index for given in args[1] for index in self._unmasked(given)]
        if name == "nonzero" and not known:
            return self._placed(self._evenly_routed(args[0]), device)
        if name == "bincount" and not known:
            experts = args[2] if len(args) > 2 else 1
            return self._placed(assumed_loads(args[0].numel(), experts), device)
        if known and (name in SIZED_BY_VALUES or _is_small(func, args, kwargs, device, pinned)):
            return self._placed(self._computed(operator, args, kwargs), device, pinned)
        result = _hollow(_meta_result(func, args, kwargs), device)
        for tensor in tensors_in([result]):
            ledger.allocated(tensor, True, pinned)
        return result

    def _mutated(self, operator: Operator, args: Any, kwargs: Any, known: bool) -> Any:
        target = kwargs.get("out", args[0])
        if known:
            self._computed(operator, args, kwargs)
        elif isinstance(target, Tensor) and holds_indices(target):
            forget(self.ledger, target)
        return target if operator.func._schema.returns else None

    def _computed(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        """Run the operator for real, on the host."""
        args, kwargs = _moved(args, kwargs, partial(values_of, self.ledger), "cpu")
        if operator.name == "histc":  # Only CUDA takes integers.
            return operator.func(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
        result = operator.func(*args, **kwargs)
        return result.zero_() if operator.only_allocates else result

    def _placed(self, values: Any, device: torch.device, pinned: bool = False) -> Any:
        """Return the tensors that stand for computed values on `device`."""
        if isinstance(values, list | tuple):
            return tuple(self._placed(item, device, pinned) for item in values)
        if not isinstance(values, Tensor):
            return values
        tensor = values if values.device == device else _hollow(values, device)
        self.ledger.allocated(tensor, values.is_meta, pinned)
        if tensor.is_meta and not values.is_meta:
            assume(self.ledger, tensor, values)
        return tensor

    def _assumed(self, name: str, tensor: Tensor) -> Any:
        """Return the value to assume when code reads a scalar from a tensor that has none."""
        if name != "_local_scalar_dense":
            return True
        # Assume that `all()` checks, such as for finiteness, pass and that others find nothing.
        if tensor.dtype == torch.bool:
            return self.last == "all"
        return 1.0 if tensor.is_floating_point() else 0

    def _unmasked(self, index: Tensor | None) -> tuple[Tensor | None, ...]:
        """Turn a mask into indices as torch does, so that the result's shape can be derived."""
        if index is None or index.dtype != torch.bool:
            return (index,)
        return self._result(operator_of(torch.ops.aten.nonzero.default), (index,), {}).unbind(1)

    def _evenly_routed(self, mask: Tensor) -> Tensor:
        """Simulate `nonzero` on a routing mask, sharing the tokens equally among the experts."""
        if mask.shape == (self.experts,):
            return torch.arange(self.experts)[:, None]
        shape = max(1, mask.numel() // self.experts), mask.ndim
        return torch.empty(shape, dtype=torch.long, device="meta")


def _refuse_two_devices(func: Any, tensors: list[Tensor]) -> None:
    """Reject mixed devices as CUDA would, so that tests without a GPU find misplaced tensors."""
    if any(item.ndim and not item.is_meta for item in tensors):
        raise RuntimeError(f"{func} was given tensors on two devices.")


def _is_small(func: Any, args: Any, kwargs: Any, device: torch.device, pinned: bool) -> bool:
    """Whether the result is worth computing for real.

    Float tensors created from no input will hold weights or statistics, so they are always hollow.
    """
    inputs, outputs = tensors_in(args), tensors_in([_meta_result(func, args, kwargs)])
    if pinned or device.type == "meta":
        return all(map(holds_indices, outputs))
    return all(
        item.nbytes <= MAX_REAL_BYTES and (inputs or item.dtype in INDEX_TYPES) for item in outputs
    )


_meta_results: dict[Any, Any] = {}


def _meta_result(func: Any, args: Any, kwargs: Any) -> Any:
    """Return the result as meta tensors. It is cached, as many of torch's shape rules are slow."""
    key = func, _mapped(args, _describe), _mapped([*kwargs.items()], _describe)
    if key not in _meta_results:
        args, kwargs = _moved(args, kwargs, _as_meta, "meta")
        _meta_results[key] = func(*args, **kwargs)
    return _meta_results[key]


def _moved(args: Any, kwargs: Any, move: Callable[[Any], Any], device: str) -> tuple[Any, Any]:
    """Return the arguments of the same call on another device."""
    placement = {"device": device, "pin_memory": None}
    options = {name: placement.get(name, _mapped(item, move)) for name, item in kwargs.items()}
    return _mapped(args, move), options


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
    if device.type == "meta" or like.nbytes <= MAX_REAL_BYTES:
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
    return untouched(like.nbytes, like.dtype).as_strided(like.shape, like.stride())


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
