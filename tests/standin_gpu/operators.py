"""ATen's operators on a GPU: counted, refused where CUDA has no kernel, and then run on the CPU."""

from functools import cache
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.standin_gpu import ledger, memory, products, runtime, streams, unordered

STORAGE_ONLY = {torch.float8_e4m3fn, torch.float8_e5m2, torch.uint16, torch.uint32, torch.uint64}
# The only operators that a storage-only dtype is trusted with.
MOVES = {
    *("copy_", "_to_copy", "clone", "cat", "stack", "index", "fill_", "zero_", "eq", "ne"),
    *("zeros_like", "zeros", "_local_scalar_dense"),
}
# These read a value back, for their result, its shape or a check.
SYNCS = {
    *("_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"),
    *("_unique2", "unique_dim", "unique_consecutive", "_linalg_check_errors", "_linalg_eigh"),
}
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def sync(gpu):
    streams.current(gpu).synchronize()


def launch(gpu, reads, writes):
    """Count one kernel, and return it as work on the GPU's current stream."""
    ledger.count("launches")
    if gpu != runtime.current():
        ledger.hazard(f"a thread computes on cuda:{gpu}, which is not its current device")
    work = streams.new_work(gpu)
    memory.use(reads, work)
    memory.use(writes, work, writes=True)
    return work


def run_on_gpu(gpu, func, args, kwargs):
    """Call a torch function, treat its operators as the GPU's, and put its results there."""
    thread = ledger.machine.thread
    if operators := getattr(thread, "operators", None):  # Autograd's hooks run within a call.
        return memory.place(func(*args, **kwargs), gpu, operators.last_work)
    operators = thread.operators = _Operators(gpu)
    # The mode's own `with` would take as long as a small operator.
    torch._C._push_on_torch_dispatch_stack(operators)
    try:
        result = func(*args, **kwargs)
    finally:
        torch._C._pop_torch_dispatch_stack(None)
        thread.operators = None
    return memory.place(result, gpu, operators.last_work)


class _Operators(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu, self.last_work = gpu, None

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Otherwise torch imports its compiler, which takes seconds.

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func._opname
        if _is_composite(func):  # Under inference_mode, nothing has split it up yet.
            with self:
                return func._op_dk(COMPOSITE, *args, **kwargs)
        if func.is_view or "empty" in name or name == "_unsafe_view":
            return func(*args, **kwargs)
        tensors = [*memory.tensors_in([*args, *kwargs.values()])]
        _refuse_missing_kernel(func, name, {tensor.dtype for tensor in tensors})
        if name != "_local_scalar_dense":
            self.last_work = launch(self.gpu, tensors, _written(func, args, kwargs))
        if _syncs(func, name, args, kwargs):
            sync(self.gpu)
        with torch._C.DisableTorchFunction():
            if name in products.PRODUCTS:
                return products.multiply(func, args, kwargs, lambda: sync(self.gpu))
            return unordered.run(func, args, kwargs)


def _written(func, args, kwargs):
    if not func._schema.is_mutable:
        return []
    named = dict(zip((one.name for one in func._schema.arguments), args, strict=False)) | kwargs
    written = [one.name for one in func._schema.arguments if one.is_write]
    return [*memory.tensors_in(map(named.get, written))]


def _syncs(func, name, args, kwargs):
    if name in ("index", "index_put", "index_put_"):
        has_mask = any(one is not None and one.dtype == torch.bool for one in args[1])
        # CUDA turns the assignment of one host value through a mask into masked_fill.
        fills = name != "index" and args[2].numel() == 1 and memory.gpu_of(args[2]) is None
        return has_mask and not (fills and len(args[1]) == 1)
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    if name == "histc":  # With no range, it reads the minimum and the maximum.
        return not any(args[2:])
    return name in SYNCS


def _refuse_missing_kernel(func, name, dtypes):
    if _lacks_cuda_kernel(func):
        ledger.fault(f"Could not run '{func}' with the 'CUDA' backend", NotImplementedError)
    if func.namespace == "aten" and name not in MOVES and dtypes & STORAGE_ONLY:
        ledger.hazard(f"CUDA may lack {name} for {min(map(str, dtypes & STORAGE_ONLY))}")


@cache
def _lacks_cuda_kernel(func):
    """Even the CPU's wheel has a header for each device that an operator has a kernel for."""
    stem = Path(torch.__file__).parent / "include/ATen/ops" / func._opname.removesuffix("_")
    has = {
        kind: Path(f"{stem}_{kind}_dispatch.h").exists()
        for kind in ("cpu", "cuda", "compositeexplicitautograd")
    }
    only_cpu = has.pop("cpu") and not any(has.values()) and unordered.ATTENTION not in func._opname
    return only_cpu or func.namespace in ("mkldnn", "mkl", "onednn")


@cache
def _is_composite(func):
    return func.namespace == "aten" and func.has_kernel_for_dispatch_key(COMPOSITE)
