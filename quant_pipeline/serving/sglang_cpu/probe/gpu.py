"""Make SGLang believe that it runs on NVIDIA GPUs, while its tensors stay on the CPU."""

import concurrent.futures
import contextlib
import importlib
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from quant_pipeline.serving.sglang_cpu import shims

MEMORY, PROCESSORS = 180 * 2**30, 132
# SGLang imports these only on a GPU.
GPU_LIBRARIES = """
    cuda cutlass deep_gemm flash_mla flashinfer humming nvidia quack sgl_fa3 tilelang triton_kernels
    soundfile timm torchcodec
"""


def pretend(capability: tuple[int, int]) -> None:
    """Pretend to have GPUs of this compute capability. This must precede SGLang's first import."""
    shims.install()
    shims.ABSENT.update(GPU_LIBRARIES.split())
    # SGLang computes with these names of CUTLASS and DeepGEMM as it chooses its kernels.
    cutlass = shims.stand_in("cutlass")
    type(cutlass).ceil_div = staticmethod(lambda size, tile: -(-size // tile))
    type(cutlass).get_num_sms = staticmethod(_always(PROCESSORS))
    # Flint's class insists on this setting of FlashInfer's.
    type(cutlass)._USE_CUDA_NORM = True
    cutlass.BFloat16.__base__.width = 16
    # DeepSeek-V4's loader would end by compiling these kernels.
    os.environ["SGLANG_OPT_USE_TILELANG_MHC_PRE"] = "0"
    # transformers must go on seeing no GPU, and caches the answer.
    importlib.import_module("transformers.utils").is_torch_cuda_available()
    properties = SimpleNamespace(
        name="NVIDIA GPU",
        major=capability[0],
        minor=capability[1],
        total_memory=MEMORY,
        multi_processor_count=PROCESSORS,
        shared_memory_per_block_optin=227 * 2**10,
        is_integrated=False,
        uuid="0",
    )
    answers = {
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), True),
        **dict.fromkeys(("current_device", "max_memory_allocated", "memory_allocated"), 0),
        **dict.fromkeys(("set_device", "synchronize", "empty_cache", "_lazy_init"), None),
        "is_current_stream_capturing": False,
        "device_count": 8,
        "get_device_capability": capability,
        "get_device_name": properties.name,
        "get_device_properties": properties,
        "mem_get_info": (MEMORY, MEMORY),
        "current_stream": _Stream(),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, _always(answer))
    for name in ("Stream", "Event", "device"):
        setattr(torch.cuda, name, _Stream)
    torch.get_device_module = _always(torch.cuda)  # type: ignore[assignment]
    torch.version.cuda = "13.0"
    # torch's modes hold only for the thread that entered them.
    concurrent.futures.ThreadPoolExecutor.submit = _run_at_once  # type: ignore[assignment]
    _OnTheCpu().__enter__()


def _always(answer: Any) -> Callable[..., Any]:
    return lambda *_, **__: answer


class _Stream(contextlib.nullcontext[None]):
    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def synchronize(self) -> None:
        pass


def _run_at_once(_: Any, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future.set_result(function(*args, **options))
    return future


class _OnTheCpu(TorchFunctionMode):
    """Puts on the CPU every tensor that is meant for a GPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        if func is torch.Tensor.to:
            args = [_on_cpu(arg) for arg in args]
        options = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        if "device" in options:
            options["device"] = _on_cpu(options["device"])
        return func(*args, **options)


def _on_cpu(device: Any) -> Any:
    is_named = isinstance(device, str | torch.device) and str(device).startswith("cuda")
    return "cpu" if is_named or type(device) is int else device
