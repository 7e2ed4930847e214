"""Record where a loader copies each tensor of the files, without moving the bytes.

The files are memory-mapped, and the parameters are allocated but never touched, so a checkpoint far
larger than memory can be loaded. A recorded copy is carried out only if the loader computes with
its target. Any one element can still be read, by following the copies back to the files.
"""

import math
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
Index = tuple[int, ...]
CONSTANTS = {aten.zeros.default: 0, aten.ones.default: 1}
# These take only a shape and a dtype from their argument.
SHAPE_ONLY = ("empty_like", "zeros_like", "ones_like", "full_like", "new_", "is_same_size")


@dataclass(frozen=True)
class Region:
    """The elements of a storage that one view of it covers."""

    offset: int
    shape: Index
    strides: Index
    dtype: torch.dtype

    @staticmethod
    def of(view: Tensor) -> "Region":
        return Region(int(view.storage_offset()), tuple(view.shape), view.stride(), view.dtype)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def offset_of(self, index: Index) -> int:
        return self.offset + sum(i * stride for i, stride in zip(index, self.strides, strict=True))

    def index_of(self, offset: int) -> Index | None:
        """Return the index of the element at this offset of the storage, if it is in the region."""
        if (rest := offset - self.offset) < 0 or 0 in self.shape:
            return None
        index = [0] * len(self.shape)
        for axis in sorted(range(len(index)), key=self.strides.__getitem__, reverse=True):
            if self.strides[axis] and self.shape[axis] > 1:
                index[axis], rest = divmod(rest, self.strides[axis])
                if index[axis] >= self.shape[axis]:
                    return None
        return None if rest else tuple(index)

    def view_in(self, tensor: Tensor) -> Tensor:
        view = torch.empty(0, dtype=self.dtype)
        return view.set_(tensor.untyped_storage(), self.offset, self.shape, self.strides)


@dataclass
class Write:
    target: Region
    # This has the target's shape. It is None if the values were computed, and not copied.
    source: Tensor | None
    # Whether it happened during the load, and not while the model was built.
    is_loaded: bool


@dataclass
class History:
    """What has happened to one storage."""

    # The tensors of the files that its values come from.
    origins: set[str] = field(default_factory=set)
    # If it maps a tensor of the files, that tensor's name and place.
    stored: tuple[str, Region] | None = None
    writes: list[Write] = field(default_factory=list)
    # How many of the writes have been carried out.
    done: int = 0


class Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.is_loading = False
        self._histories: weakref.WeakKeyDictionary[Any, History] = weakref.WeakKeyDictionary()
        # The origins of the number that was last taken out of a tensor.
        self._last_number: tuple[Any, set[str]] = (None, set())

    def history(self, tensor: Tensor) -> History:
        return self._histories.setdefault(tensor.untyped_storage(), History())

    def read_from_file(self, name: str, tensor: Tensor) -> None:
        self._histories[tensor.untyped_storage()] = History({name}, (name, Region.of(tensor)))

    def origin(self, tensor: Tensor, index: Index) -> tuple[str, Index] | None:
        """Return the tensor of the files and the index in it that an element was copied from."""
        history, offset = self.history(tensor), Region.of(tensor).offset_of(index)
        if found := self._write_at(tensor, offset, history.writes):
            source = found[0].source
            return None if source is None else self.origin(source, found[1])
        if history.stored and history.stored[1].dtype.itemsize == tensor.element_size():
            place = history.stored[1].index_of(offset)
            return None if place is None else (history.stored[0], place)
        return None

    def element(self, tensor: Tensor, index: Index) -> Tensor:
        """Return an element as it would be if every copy had been carried out."""
        history, offset = self.history(tensor), Region.of(tensor).offset_of(index)
        pending = history.writes[history.done :]
        if any(write.target.dtype.itemsize != tensor.element_size() for write in pending):
            self._carry_out(tensor)
        elif found := self._write_at(tensor, offset, pending):
            write, place = found
            assert write.source is not None
            return self.element(write.source, place).to(write.target.dtype).view(tensor.dtype)
        return tensor.detach()[index]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (
            func.is_view
            or func is aten._unsafe_view.default
            or func.__name__.startswith(SHAPE_ONLY)
        ):
            return func(*args, **kwargs)
        if func in (aten.copy_.default, aten.fill_.Tensor):
            return self._copy(args[0], args[1])
        if func in (aten.fill_.Scalar, aten.zero_.default):
            return self._fill(args[0], args[1] if args[1:] else 0)
        if func in CONSTANTS:
            return self._fill(aten.empty.memory_format(*args, **kwargs), CONSTANTS[func])
        if func in (aten.clone.default, aten._to_copy.default):
            options = {name: value for name, value in kwargs.items() if name != "non_blocking"}
            return self._copy(aten.empty_like.default(args[0], **options), args[0])
        if func is aten.cat.default and _are_alike(args[0]):
            return self._concatenate(*args)
        return self._compute(func, args, kwargs)

    def _copy(self, target: Tensor, source: Tensor) -> Tensor:
        if not target.is_cpu or not source.is_cpu:
            return target.copy_(source)
        past, history = self.history(source), self.history(target)
        if past is history:
            self._carry_out(source)
        if (not past.stored and past.done == len(past.writes)) or past is history:
            # The loader might reuse this memory.
            source = self._snapshot(source, past)
        # As in a real copy, this raises if the shapes don't match.
        source = source.expand(target.shape)
        history.writes.append(Write(Region.of(target), source, self.is_loading))
        history.origins |= past.origins
        return target

    def _snapshot(self, tensor: Tensor, past: History) -> Tensor:
        copy = tensor.clone()
        self.history(copy).origins |= past.origins
        return copy

    def _fill(self, target: Tensor, value: Any) -> Tensor:
        source = torch.full((), value, dtype=target.dtype)
        if self._last_number[0] == value:
            self.history(source).origins |= self._last_number[1]
        return self._copy(target, source)

    def _concatenate(self, parts: list[Tensor], axis: int = 0) -> Tensor:
        sizes = [part.shape[axis] for part in parts]
        whole = aten.cat.default([torch.empty_like(part, device="meta") for part in parts], axis)
        whole = torch.empty_like(whole, device="cpu")
        for target, part in zip(whole.split(sizes, axis), parts, strict=True):
            self._copy(target, part)
        return whole

    def _compute(self, func: Any, args: Any, kwargs: Any) -> Any:
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        for tensor in inputs:
            self._carry_out(tensor)
        # SGLang's own operators have only CUDA kernels. Those that a loader calls fill an argument.
        is_kernel = func.namespace == "sglang" and not func._schema.returns
        result = None if is_kernel else func(*args, **kwargs)
        origins = set().union(*(self.history(tensor).origins for tensor in inputs))
        if func is aten._local_scalar_dense.default:
            self._last_number = (result, origins)
        for output in tree_leaves(result) if origins else ():
            if isinstance(output, Tensor):
                history = self.history(output)
                history.origins |= origins
                history.writes.append(Write(Region.of(output), None, self.is_loading))
                history.done = len(history.writes)
        return result

    def _carry_out(self, tensor: Tensor) -> None:
        history = self.history(tensor)
        pending, history.done = history.writes[history.done :], len(history.writes)
        for write in pending:
            assert write.source is not None
            self._carry_out(write.source)
            write.target.view_in(tensor).copy_(write.source)

    @staticmethod
    def _write_at(tensor: Tensor, offset: int, writes: list[Write]) -> tuple[Write, Index] | None:
        for write in reversed(writes):
            if write.target.dtype.itemsize != tensor.element_size():
                return None
            if (index := write.target.index_of(offset)) is not None:
                return write, index
        return None


def _are_alike(parts: list[Tensor]) -> bool:
    return all(part.is_cpu and part.ndim == parts[0].ndim > 0 for part in parts)
