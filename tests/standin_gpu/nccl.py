"""NCCL's demands, over gloo. Ranks that disagree get an error, where NCCL would hang."""

from contextlib import nullcontext

import torch
import torch.distributed as dist

from tests.standin_gpu import ledger, runtime
from tests.standin_gpu.memory import gpu_of, name_of, tensors_in

# In these, every rank's first tensor has the same size.
EVEN = ("all_reduce", "reduce", "broadcast", "all_gather_into_tensor", "reduce_scatter_tensor")
UNEVEN = ("all_gather", "all_to_all_single")
ON_OBJECTS = ("all_gather_object", "broadcast_object_list", "gather_object", "barrier")


def patches():
    join, gather = dist.init_process_group, dist.all_gather_object
    is_nccl = False

    def init_process_group(backend=None, **options):
        nonlocal is_nccl
        is_nccl = backend == "nccl"
        options.pop("device_id", None)
        join("gloo" if is_nccl else backend, **options)

    def agree(*call):
        ledger.count("collectives")
        calls = [None] * dist.get_world_size()
        gather(calls, (runtime.number(), call))
        if len({gpu for gpu, _ in calls}) < len(calls):
            ledger.fault("NCCL error: duplicate GPU detected")
        if any(theirs != call for _, theirs in calls):
            ledger.fault(f"NCCL would hang, because the ranks call {calls}")

    def checked(name):
        collective = getattr(dist, name)

        def call(*args, **options):
            if is_nccl:
                tensors = [] if name in ON_OBJECTS else [*tensors_in([*args, *options.values()])]
                for tensor in tensors:
                    if (gpu := gpu_of(tensor)) != runtime.number():
                        ledger.fault(f"NCCL error: the tensor is on {name_of(gpu)}")
                    if not tensor.is_contiguous():
                        ledger.fault("Tensors must be contiguous", ValueError)
                    if tensor.dtype in (torch.int16, torch.uint16):
                        ledger.fault(f"NCCL does not support {tensor.dtype}", TypeError)
                sizes = [tensor.numel() for tensor in tensors if name in EVEN]
                agree(name, sizes, {str(tensor.dtype) for tensor in tensors})
            with torch._C.DisableTorchFunction() if name not in ON_OBJECTS else nullcontext():
                return collective(*args, **options)

        return call

    yield dist, "init_process_group", init_process_group
    yield from ((dist, name, checked(name)) for name in (*EVEN, *UNEVEN, *ON_OBJECTS))
