"""The vLLM platform class of the CPU emulation."""

import math
import os
from typing import Any

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

# By default the KV cache takes 90% of the machine's memory, and takes seconds to clear.
CACHED_CONTEXTS = 4
MIN_CACHE_BYTES = 2**26


class TorchCpuPlatform(CpuPlatform):
    simple_compile_backend = "eager"

    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        """Report an unknown CPU, so that vLLM uses its Triton-free runner. x86 needs triton-cpu."""
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls) -> None:
        """Do nothing, because the CUDA wheel has no CPU kernels."""

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        from vllm.model_executor.models import registry

        # vLLM inspects models in a subprocess to avoid initializing CUDA. Skip that slow import.
        registry._run_in_subprocess = lambda inspect: inspect()
        if parser:
            # The emulation has no kernels for vision or audio encoders.
            parser.set_defaults(host="127.0.0.1", language_model_only=True)

    @classmethod
    def check_and_update_config(cls, config: Any) -> None:
        from vllm.config import CompilationMode

        config.compilation_config.mode = CompilationMode.NONE
        config.compilation_config.custom_ops = ["none"]
        config.kernel_config.enable_jit_warmup = False
        cache, parallel = config.cache_config, config.parallel_config
        cache.kv_cache_memory_bytes = cache.kv_cache_memory_bytes or _cache_bytes(
            config.model_config
        )
        # The KV cache block size must divide the attention chunk size, which is small in a twin.
        if chunk := config.model_config and config.model_config.attention_chunk_size:
            cache.block_size, cache.user_specified_block_size = math.gcd(chunk, 128), True
        parallel.worker_cls = f"{__package__}.worker.EmulatingWorker"
        executor = parallel.distributed_executor_backend
        super().check_and_update_config(config)
        # Keep the executor: vLLM spawns workers only to bind threads, and each imports vLLM again.
        parallel.distributed_executor_backend = executor
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"


def _cache_bytes(model: Any) -> int:
    if model is None:
        return MIN_CACHE_BYTES
    heads = model.get_total_num_hidden_layers() * model.get_total_num_kv_heads()
    each_token = 2 * heads * model.get_head_size() * model.dtype.itemsize
    # `--max-model-len auto` shortens the context to what this cache holds.
    context = int(os.environ.get("QUANT_PIPELINE_EMULATED_CONTEXT", model.max_model_len))
    tokens = CACHED_CONTEXTS * min(context, model.max_model_len)
    if model.original_max_model_len not in (None, -1):
        tokens = max(tokens, model.max_model_len)
    return MIN_CACHE_BYTES + tokens * each_token
