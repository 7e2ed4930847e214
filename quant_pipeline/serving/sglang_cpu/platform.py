"""The SGLang platform class of the CPU emulation."""

import importlib
import os
from typing import Any

from sglang.srt.platforms.cpu import CpuSRTPlatform
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import PlatformCapabilities

# By default the KV cache would take most of the machine's memory.
CACHED_CONTEXTS, DEFAULT_CONTEXT, RUNNING_REQUESTS = 4, 4096, 16


class TorchCpuPlatform(CpuSRTPlatform):
    # SGLang's own CPU platform needs AMX and compiled kernels, and refuses most formats. On a
    # platform that it doesn't know, it picks a GPU's methods and its operators' torch code.
    _enum = PlatformEnum.OOT
    capabilities = PlatformCapabilities()

    def get_device(self, device_id: int | None = None) -> str:
        return "cpu"

    def apply_server_args_defaults(self, args: Any) -> None:
        # SGLang only logs a failure of a general plugin, and would start without these kernels.
        importlib.import_module(f"{__package__}.server")
        context = int(os.environ.get("QUANT_PIPELINE_EMULATED_CONTEXT", DEFAULT_CONTEXT))
        # Without its kernels SGLang turns this backend into torch_native, but only after checking
        # that the model's backend has sinks if it needs them. This plugin's torch_native has.
        args.device, args.attention_backend = "cpu", "intel_amx"
        args.max_total_tokens = args.max_total_tokens or CACHED_CONTEXTS * context
        args.max_running_requests = args.max_running_requests or RUNNING_REQUESTS
        args.max_mamba_cache_size = args.max_running_requests
        # Each of these only saves time or memory on a GPU, and needs kernels or CUDA streams.
        args.disable_overlap_schedule = args.disable_hybrid_swa_memory = True
        args.disable_cuda_graph = True
        # A cached prefix would outlive the switch that turns activation quantization off.
        args.disable_radix_cache = True
        if args.enable_lora:
            importlib.import_module(f"{__package__}.lora")
            args.lora_backend = "torch_native"
        # Images need torchvision, and a twin has no processor.
        args.disable_multimodal = True
        # The distributed group needs no port, and SGLang would search for one on every interface.
        args.nccl_port = args.nccl_port or args.port
        # A slow CPU may spend longer on one batch than the watchdog allows.
        args.watchdog_timeout = 24 * 3600
