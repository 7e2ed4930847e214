"""The platform that vLLM is told it runs on."""

import math
import os
from typing import Any

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

# Left alone, the cache takes nine tenths of the machine's memory, and seconds to clear.
CACHED_CONTEXTS = 4
LEAST_CACHE_BYTES = 2**26


class TorchCpuPlatform(CpuPlatform):
    simple_compile_backend = "eager"

    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        """On x86 vLLM demands triton-cpu. Elsewhere it uses its Triton-free model runner."""
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel has none for a CPU."""

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        from vllm.model_executor.models import registry

        # vLLM inspects a model in a new process to keep CUDA out of this one. Importing is slow.
        registry._run_in_subprocess = lambda inspect: inspect()
        if parser:
            parser.set_defaults(host="127.0.0.1")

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
        # A twin's chunks are shorter than a CPU's usual block, which must divide them.
        if chunk := config.model_config and config.model_config.attention_chunk_size:
            cache.block_size, cache.user_specified_block_size = math.gcd(chunk, 128), True
        parallel.worker_cls = f"{__package__}.worker.EmulatingWorker"
        executor = parallel.distributed_executor_backend
        super().check_and_update_config(config)
        # Spawned processes only serve to bind threads, and each would import vLLM again.
        parallel.distributed_executor_backend = executor
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"


def _cache_bytes(model: Any) -> int:
    if model is None:
        return LEAST_CACHE_BYTES
    heads = model.get_total_num_hidden_layers() * model.get_total_num_kv_heads()
    each_token = 2 * heads * model.get_head_size() * model.dtype.itemsize
    return LEAST_CACHE_BYTES + CACHED_CONTEXTS * model.max_model_len * each_token
