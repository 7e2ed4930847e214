"""Track which device each tensor is on, and refuse the mixtures of devices that CUDA refuses.

Views, parameters and autograd work as ever, because every tensor is a plain CPU tensor. One
TorchFunctionMode, beneath any of the program's own, answers `.device` and places the results.
"""

import threading

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.standin_gpu import ledger, memory, runtime, streams
from tests.standin_gpu.memory import gpu_of, name_of, tensors_in
from tests.standin_gpu.operators import run_on_gpu, sync
from tests.standin_gpu.runtime import HOST

CPU = torch.device("cpu")
# These also take indices from the host.
INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
# Unlike elementwise operators, these refuse even a scalar that is on the host.
NO_HOST_SCALARS = {"cat", "stack", "equal", "allclose", "isin", "searchsorted", "clamp", "clamp_"}
# These read no tensor's values.
METADATA = {
    *("size", "dim", "numel", "stride", "untyped_storage", "storage_offset", "data_ptr"),
    *("is_contiguous", "is_floating_point", "element_size", "__len__", "__set__", "__hash__"),
    *("_parse_to", "device", "_set_grad_enabled", "_has_compatible_shallow_copy_type"),
    *("expand_as", "view_as", "reshape_as", "view", "transpose", "permute", "t", "expand"),
    *("unsqueeze", "squeeze", "unflatten", "split", "chunk", "unbind", "diagonal", "detach"),
}
IN_PLACE = {f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "and", "or", "xor", "pow")}


class Placement(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            answer = ATTRIBUTES.get(getattr(func.__self__, "__name__", None))
            gpu = gpu_of(args[0]) if answer else HOST
            return func(*args) if gpu is HOST else answer(gpu)
        if name in METADATA or (name == "__getitem__" and _is_slicing(args[1])):
            return func(*args, **kwargs)
        if name in METHODS and args and isinstance(args[0], Tensor):
            return METHODS[name](*args, **kwargs)
        if kwargs.pop("pin_memory", False):
            return memory.pin(func(*args, **kwargs))

        tensors = [*tensors_in([*args, *kwargs.values()])]
        if (device := kwargs.get("device")) is None:
            gpu = _common_gpu(name, tensors)
        elif (gpu := _named_gpu(device)) is not HOST:
            kwargs["device"] = CPU
        _check_generator(kwargs.get("generator"), gpu)
        if gpu is HOST:
            return _call_on_host(func, name, tensors, args, kwargs)
        return _call_on_gpu(func, name, gpu, args, kwargs)


def _is_slicing(index):
    parts = index if type(index) is tuple else (index,)
    return all(
        type(part) is int
        or part is None
        or part is ...
        or (type(part) is slice and Tensor not in (type(part.start), type(part.stop)))
        for part in parts
    )


def _call_on_host(func, name, tensors, args, kwargs):
    result = func(*args, **kwargs)
    if pinned := [*filter(memory.is_pinned, tensors)]:
        is_view = any(map(memory.is_pinned, tensors_in([result])))
        if _writes_first(name) or not is_view:
            memory.use(pinned, None)
            memory.use(tensors[:1], None, _writes_first(name))
    return result


def _call_on_gpu(func, name, gpu, args, kwargs):
    if name == "get_device":
        return gpu
    if name in ("numpy", "__array__"):
        ledger.fault(f"can't convert cuda:{gpu} device type tensor to numpy", TypeError)
    if name == "__reduce_ex__":
        ledger.hazard("a GPU's tensor is pickled")
    if name in ("tolist", "tensor", "new_tensor", "as_tensor", "asarray"):
        sync(gpu)
    if name in ("__truediv__", "__itruediv__", "div", "div_") and not kwargs:
        func, args = _by_reciprocal(func, name, *args)
    if name == "one_hot":
        func = _one_hot
    return run_on_gpu(gpu, func, args, kwargs)


def _writes_first(name):
    return name in IN_PLACE or name == "__setitem__" or (name[-1:] == "_" and name[-2:] != "__")


def _named_gpu(device):
    is_gpu = isinstance(device, int) or torch.device(device).type == "cuda"
    return runtime.number(device) if is_gpu else HOST


def _common_gpu(name, tensors):
    gpus = [gpu_of(tensor) for tensor in tensors]
    gpu = next((one for one in gpus if one is not HOST), HOST)
    for position, (tensor, own) in enumerate(zip(tensors, gpus, strict=True)):
        if own == gpu:
            continue
        is_written = _writes_first(name) and not position
        if name in INDEXING and position and not tensor.is_floating_point():
            sync(gpu)
        elif name == "__setitem__":  # With slices this is a copy, but not with a GPU's index.
            indices = [one for one in tensors[1:-1] if one.ndim and not one.is_floating_point()]
            if indices and tensor.ndim:
                ledger.fault(f"{name} got tensors on cuda:{gpu} and {name_of(own)}")
            if tensor.ndim:
                sync(gpu)
            return gpus[0]
        elif name == "__getitem__" and all(one.ndim == 0 for one in tensors[1:]):
            sync(gpu)
            return gpus[0]
        elif own is not HOST or tensor.ndim or name in NO_HOST_SCALARS or is_written:
            ledger.fault(
                f"Expected all tensors to be on the same device, but {name} got cuda:{gpu} "
                f"and {name_of(own)}"
            )
    return gpu


def _check_generator(generator, gpu):
    expected = "cpu" if gpu is HOST else "cuda"
    if generator is not None and (found := generator.device.type) != expected:
        ledger.fault(f"Expected a '{expected}' device type for generator but found '{found}'")


def _by_reciprocal(func, name, x, y):
    """CUDA divides by a number on the host by multiplying, which can change the last bit."""
    on_host = not isinstance(y, Tensor) or (y.ndim == 0 and gpu_of(y) is HOST)
    if not (on_host and isinstance(x, Tensor) and x.dtype == torch.float32):
        return func, (x, y)
    inverse = (1 / torch.as_tensor(y, dtype=torch.float32)).item()
    return (Tensor.mul_ if _writes_first(name) else Tensor.mul), (x, inverse)


def _one_hot(indices, num_classes=-1):
    """Unlike the CPU, CUDA doesn't read the indices back to check their range."""
    classes = int(indices.max()) + 1 if num_classes < 0 else num_classes
    return indices.new_zeros(*indices.shape, classes).scatter_(-1, indices[..., None], 1)


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        like = gpu_of(args[0])
        args = (args[0].device if like is HOST else name_of(like), args[0].dtype, *args[1:])
    if args and isinstance(args[0], int):
        args = (name_of(args[0]), *args[1:])
    if isinstance(kwargs.get("device"), int):
        kwargs["device"] = name_of(kwargs["device"])
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    if tensor.is_meta or (device and device.type == "meta"):
        return tensor.to(CPU if device and device.type == "cuda" else device, dtype, copy=copy)
    source = gpu_of(tensor)
    target = source if device is None else _named_gpu(device)
    options = {"dtype": dtype, "memory_format": layout or torch.preserve_format}
    if source == target:
        if dtype in (None, tensor.dtype) and not (copy or layout):
            return tensor
        call = (tensor,), {"copy": copy, **options}
        if source is HOST:
            return _call_on_host(Tensor.to, "to", [tensor], *call)
        return _call_on_gpu(Tensor.to, "to", source, *call)
    moved = memory.place(tensor.to(copy=True, **options), target)
    if target is HOST and non_blocking:
        memory.pin(moved)
    _transfer(tensor, moved, non_blocking)
    return moved


def _copy(target, source, non_blocking=False):
    gpu = gpu_of(target)
    if isinstance(source, Tensor) and gpu_of(source) != gpu:
        _transfer(source, target, non_blocking)
        return target.copy_(source)
    if gpu is HOST:
        tensors = [*tensors_in([target, source])]
        return _call_on_host(Tensor.copy_, "copy_", tensors, (target, source), {})
    return _call_on_gpu(Tensor.copy_, "copy_", gpu, (target, source), {})


def _transfer(source, target, non_blocking):
    to_host = gpu_of(target) is HOST
    gpu = gpu_of(source if to_host else target)
    ledger.count("bytes to the host" if to_host else "bytes to a GPU", source.nbytes)
    if HOST not in (gpu_of(source), gpu_of(target)):
        # torch orders a copy between GPUs after both of their current streams' work.
        streams.current(gpu).wait_stream(streams.current(gpu_of(source)))
        memory.use([target], streams.new_work(gpu), writes=True)
        return
    work = streams.new_work(gpu)
    memory.use([source], work)
    memory.use([target], work, writes=True)
    # A copy to pageable memory returns only when it is complete.
    if not non_blocking or (to_host and not memory.is_pinned(target)):
        sync(gpu)


def _register_hook(tensor, hook):
    """Autograd calls the hook from within a call for which this mode has stepped aside."""
    gpu = gpu_of(tensor)

    def placed(gradient):
        memory.place(gradient, gpu)
        with Placement():
            return hook(gradient)

    return tensor.register_hook(placed)


def _pin(tensor):
    return tensor if memory.is_pinned(tensor) else memory.pin(tensor.clone())


def _as_tensor(tensor, dtype=None, device=None):
    return _to(tensor, dtype=dtype, device=device)


def _record_stream(tensor, stream):
    memory.allocation_of(tensor).recorded_streams.add(stream)


METHODS = {
    "to": _to,
    "type_as": _to,
    "cpu": lambda tensor, **options: _to(tensor, CPU, **options),
    "cuda": lambda tensor, device=None, **options: _to(tensor, runtime.number(device), **options),
    "as_tensor": _as_tensor,
    "asarray": _as_tensor,
    "copy_": _copy,
    "pin_memory": _pin,
    "is_pinned": memory.is_pinned,
    "register_hook": _register_hook,
}
ATTRIBUTES = {
    "device": lambda gpu: torch.device("cuda", gpu),
    "is_cuda": lambda _: True,
    "is_cpu": lambda _: False,
}


def patches():
    begin = threading.Thread._bootstrap_inner

    def begin_placed(thread):
        with Placement():
            begin(thread)

    # A mode belongs to one thread.
    yield threading.Thread, "_bootstrap_inner", begin_placed
    yield Tensor, "record_stream", _record_stream
