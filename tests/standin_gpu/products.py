"""Matrix products as CUDA does them.

The grouped product follows torch's GroupedMMUtils.h, GroupMMCommon.cuh and GroupedBlas.cpp.
"""

from itertools import pairwise

import torch
from torch import Tensor

from tests.standin_gpu import ledger

PRODUCTS = {
    *("mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_", "mv", "dot"),
    *("convolution", "_grouped_mm"),
}
HALF = {torch.bfloat16, torch.float16}
ALIGNMENT = 16
MAX_GROUPS = 1023


def multiply(func, args, kwargs, sync):
    """Sum half-precision products in float32, as tensor cores do. Only CUDA has `out_dtype`."""
    if func._opname == "_grouped_mm":
        return _grouped(sync, *args, **kwargs)
    *_, a, b = [one for one in args if isinstance(one, Tensor)]
    if not a.is_floating_point():
        ledger.fault(f'"{func._opname}_cuda" not implemented for integers', NotImplementedError)
    if a.dtype != b.dtype:
        # The CPU refuses this too, so it is no fault of the CUDA path.
        raise RuntimeError(f"{func} expected its matrices to have the same dtype")
    dtype = a.dtype
    if func._overloadname.startswith("dtype"):
        func, (*args, dtype) = (
            getattr(func.overloadpacket, "out" if "out" in kwargs else "default"),
            args,
        )
        if dtype != a.dtype and not (a.dtype in HALF and dtype == torch.float32):
            ledger.fault("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    if a.dtype not in HALF or (func._schema.is_mutable and dtype == a.dtype):
        return func(*args, **kwargs)
    wide = (one.float() if isinstance(one, Tensor) else one for one in args)
    return func(*wide, **kwargs).to(dtype)


def _grouped(sync, a, b, offs=None, bias=None, out_dtype=None):
    _validate(a, b, offs, bias, out_dtype)
    has_kernel = a.dtype == torch.bfloat16 and ledger.machine.major_minor[0] in (9, 10)
    groups = len(a if offs is None else offs)
    _require(groups <= MAX_GROUPS or not has_kernel, "Can't process more than 1024 groups")
    if offs is None:
        return (a.float() @ b.float()).to(a.dtype)
    spans = [slice(*ends) for ends in pairwise([0, *offs.tolist()])]
    if has_kernel:
        ledger.count("launches")  # One more kernel prepares each group's pointers.
        _check_spans(a, b, spans)
    else:  # torch reads the offsets back, and multiplies one group at a time.
        sync()
        ledger.count("launches", groups - 1)

    x, y = a.float(), b.float()
    if a.ndim == b.ndim:
        return torch.stack([x[:, span] @ y[span] for span in spans]).to(a.dtype)
    # Whatever lies after the last offset is left uninitialized.
    out = torch.full((a.shape[-2], b.shape[-1]), torch.nan, dtype=a.dtype)
    for group, span in enumerate(spans):
        if a.ndim == 2:
            out[span] = x[span] @ y[group]
        else:
            out[:, span] = x[group] @ y[:, span]
    return out


def _validate(a, b, offs, bias, out_dtype):
    _require(a.dtype in {*HALF, torch.float32}, "Expected a Float32, BFloat16 or Float16 matrix")
    _require(a.dtype == b.dtype, "Expected mat_a and mat_b to have the same dtype")
    _require(out_dtype in (None, a.dtype), "Grouped gemm output dtype must match `mat_a` dtype")
    _require(bias is None, "Bias not supported yet")
    for matrix in (a, b):
        _require(matrix.ndim in (2, 3), "Each matrix has to be 2 or 3d")
        start = matrix.storage_offset() * matrix.itemsize
        _require(start % ALIGNMENT == 0, "expected data_ptr to be aligned to 16 bytes")
        stride = matrix.stride(-1 if _is_transposed(matrix) else -2) * matrix.itemsize
        _require(stride % ALIGNMENT == 0, "strides should be multiple of 16 bytes")
        if matrix.ndim == 3:
            _require(len(matrix) == len(a if offs is None else offs), "batch sizes have to match")
    has_2d = 2 in (a.ndim, b.ndim)
    _require((offs is not None) == has_2d, "Have to provide offsets if there is a 2d matrix")
    if has_2d:
        _require(offs.ndim == 1 and offs.dtype == torch.int32, "Offsets have to be 1D and int32")


def _check_spans(a, b, spans):
    """The kernel asserts these on the device, which ends the process's use of CUDA."""
    if a.ndim == b.ndim:
        length, must_align = a.shape[1], not _is_transposed(a) or _is_transposed(b)
    elif a.ndim == 2:
        length, must_align = len(a), _is_transposed(a)
    else:
        length, must_align = b.shape[1], True
    sizes = [span.stop - span.start for span in spans]
    failed = "CUDA error: device-side assert triggered: expected"
    _require(min(sizes) >= 0, f"{failed} gemm dimension to be greater or equal 0")
    _require(spans[-1].stop <= length, f"{failed} offset to be less than tensor size")
    is_aligned = all(size * a.itemsize % ALIGNMENT == 0 for size in sizes[:-1])
    _require(is_aligned or not must_align, f"{failed} each group's size to be a multiple of 16")


def _is_transposed(matrix):
    (rows, columns), (row_stride, column_stride) = matrix.shape[-2:], matrix.stride()[-2:]
    if row_stride == 1 and column_stride >= max(1, rows):
        return True
    _require(column_stride == 1 and row_stride >= max(1, columns), "Invalid strides/sizes")
    return False


def _require(condition, message):
    if not condition:
        ledger.fault(message)
