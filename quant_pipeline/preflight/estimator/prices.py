"""Price one torch operator on a machine, from the shapes of its arguments and results.

An operator takes as long as its arithmetic, its memory traffic or its launch, whichever is slowest.
Python's time to issue it comes on top, and so does the wait if the host needs its result.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from quant_pipeline.preflight.estimator.ledger import Ledger

# For each matrix product, the index of the operand whose last axis is the contracted one.
PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "_linear_pointwise": 0, "_grouped_mm": 0}
PRODUCTS |= {"addmm": 1, "addmm_": 1, "baddbmm": 1, "baddbmm_": 1}
# The FLOPs for an n x n matrix and a result with m columns, in units of n squared times m. CUDA
# has no kernel for `cholesky_inverse`, and solves against the identity.
FACTORIZATIONS = {
    "linalg_cholesky_ex": 1 / 3,
    "linalg_solve_triangular": 1,
    "cholesky_solve": 2,
    "cholesky_inverse": 2,
    "linalg_inv_ex": 8 / 3,
}
# The speed of a factorization or a triangular solve, relative to a matrix product.
FACTORIZATION_RATE = 0.25
# These operators touch only some rows of their largest tensor.
READS_ROWS = {"index", "index_select", "gather", "embedding"}
WRITES_ROWS = {"index_add_", "index_copy_", "index_put_", "_index_put_impl_"}
COPIES = {"copy_", "_to_copy"}
VIEWS = {"_unsafe_view", "lift_fresh", "_reshape_alias"}
# The host waits for these, to learn a value, the size of the result, or whether they failed.
SYNCS = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"}
SYNCS |= {"_unique2", "unique_consecutive", "_linalg_check_errors", "cholesky_inverse"}
# A Triton kernel behind a custom operator takes Python as long as this many built-in operators.
CUSTOM_OPERATOR_CALLS = 5
# One step of a kernel's serial loop waits for a load from memory and for a reduction.
STEP_SECONDS = 1e-6


@dataclass(frozen=True)
class Operator:
    func: Any
    name: str
    is_view: bool
    is_mutable: bool

    @property
    def only_allocates(self) -> bool:
        return self.name.startswith(("empty", "new_empty"))


@cache
def operator_of(func: Any) -> Operator:
    name = func.overloadpacket.__name__
    is_view = func.is_view or name in VIEWS or torch.Tag.inplace_view in func.tags
    return Operator(func, name, is_view, func._schema.is_mutable)


def tensors_in(values: Any) -> list[Tensor]:
    nested = (item if isinstance(item, list | tuple) else [item] for item in values)
    return [item for some in nested for item in some if isinstance(item, Tensor)]


def charge(ledger: Ledger, operator: Operator, args: Any, kwargs: Any, result: Any) -> None:
    """Add the cost of one call that isn't a view or a bare allocation."""
    name, machine = operator.name, ledger.machine
    inputs, outputs = tensors_in([*args, *kwargs.values()]), tensors_in([result])
    if name in COPIES and (source := args[name == "copy_"]).is_meta != result.is_meta:
        host = ledger.storage_of(result if source.is_meta else source)
        non_blocking = kwargs.get("non_blocking") or (len(args) > 2 and args[2])
        return ledger.copy(result.nbytes, bool(host and host.is_pinned), not non_blocking)
    traffic = _traffic(operator, inputs, outputs)
    if machine.is_gpu and not any(tensor.is_meta for tensor in (*inputs, *outputs)):
        return ledger.spend("copies", traffic / machine.host_elementwise)
    if _waits(operator, args, kwargs):
        ledger.sync()
    if not outputs and not operator.is_mutable:
        return None
    if operator.func.namespace == "quant_pipeline":
        ledger.issue(CUSTOM_OPERATOR_CALLS - 1)
    if name == "_grouped_mm" and inputs[0].dtype != torch.bfloat16:
        # CUDA's grouped kernel takes only bfloat16. Otherwise torch loops over the groups.
        groups = max(len(tensor) for tensor in (*inputs, result) if tensor.ndim == 3)
        ledger.sync()
        ledger.launch("launches", (groups - 1) * machine.launch_seconds, count=groups - 1)
    operations, rate = _arithmetic(ledger, operator, args, kwargs, result)
    seconds, part = max(
        (operations / rate, "products"),
        (traffic / machine.elementwise, "elementwise"),
        (machine.launch_seconds + (args[2] * STEP_SECONDS if name == "kernel" else 0), "launches"),
    )
    return ledger.launch(part, seconds, operations)


def _waits(operator: Operator, args: Any, kwargs: Any) -> bool:
    """Whether the host waits for the GPU during this call."""
    if operator.name in ("index", "index_put_", "_index_put_impl_"):
        # A mask becomes indices by `nonzero`, and indices on the host are copied first.
        indices = tensors_in(args[1])
        return any(index.dtype == torch.bool or not index.is_meta for index in indices)
    if operator.name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return operator.name in SYNCS


def _traffic(operator: Operator, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    """Return the bytes that the call reads and writes. A fused kernel touches each tensor once."""
    if operator.name in READS_ROWS:
        touched = outputs * 2
    elif operator.name in WRITES_ROWS:
        touched = inputs[-1:] * 3
    elif operator.name == "copy_":
        touched = inputs
    elif operator.name.startswith("new_") or operator.name.endswith("_like"):
        touched = outputs
    else:
        touched = [*inputs, *outputs]
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in touched)


def _arithmetic(
    ledger: Ledger, operator: Operator, args: Any, kwargs: Any, result: Any
) -> tuple[float, float]:
    """Return the call's FLOPs, and the rate at which the machine does them."""
    name, machine = operator.name, ledger.machine
    if name == "kernel":  # A Triton kernel's launcher states its work. See formats/fused.py.
        return args[1], machine.float32
    if name in FACTORIZATIONS:
        square = args[name == "cholesky_solve"]
        operations = FACTORIZATIONS[name] * tensors_in([result])[0].numel() * square.shape[-1]
        return operations, machine.float32 * FACTORIZATION_RATE
    if name in PRODUCTS:
        operand = args[PRODUCTS[name]]
        operations = 2 * result.numel() * operand.shape[-1]
        if name == "_grouped_mm" and operand.ndim == args[1].ndim == 2:
            operations /= len(result)  # The groups divide the contracted axis among them.
    else:
        return 0, machine.float32
    return operations, machine.float32 if operand.dtype == torch.float32 else machine.bfloat16
