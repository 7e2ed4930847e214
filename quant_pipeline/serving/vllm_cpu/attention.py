"""Paged attention, for vLLM's own CPU backends."""

from typing import Any

from torch import Tensor
from vllm import _cpu_ops
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.attention.backends.mla import cpu_mla

from quant_pipeline.serving.torch_kernels import FP8, NotEmulatedError, attend, spans, to_fp8
from quant_pipeline.serving.vllm_cpu.batch import replaces

cpu_attn._get_attn_isa = lambda *_: "torch"
cpu_attn.CPUAttentionBackend.supports_kv_cache_dtype = staticmethod(
    lambda dtype: dtype in (None, "auto", "bfloat16", "float16", "fp8", "fp8_e4m3")
)
for backend in (cpu_attn.CPUAttentionBackend, cpu_mla.CPUMLABackend, cpu_mla.MLACommonBackend):
    backend.get_supported_head_sizes = staticmethod(list)  # An empty list means any head size.
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None


@replaces
def cpu_attn_reshape_and_cache(
    key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor, *_: Any, **scales: Any
) -> None:
    """Write keys and values to KV caches of shape [block, head, slot in block, channel]."""
    kept, size = (slots >= 0).nonzero()[:, 0], keys.shape[2]
    for new, cache, scale in ((key, keys, scales["k_scale"]), (value, values, scales["v_scale"])):
        if cache.element_size() == 1:
            new = to_fp8(new, scale).view(cache.dtype)
        cache[slots[kept] // size, :, slots[kept] % size] = new[kept]


@replaces
def cpu_attention_with_kv_cache(
    query: Tensor, output: Tensor, block_table: Tensor, seq_lens: Tensor, **kwargs: Any
) -> None:
    """Compute causal paged attention. `query` and `output` are [token, head, channel]."""
    if not kwargs["causal"]:
        raise NotEmulatedError("attention that is not causal")

    def read(cache: Tensor, scale: float, row: int, length: int) -> Tensor:
        pages = cache[block_table[row, : -(-length // cache.shape[2])].long()]
        pages = pages.view(FP8).float() * scale if cache.element_size() == 1 else pages.float()
        return pages.transpose(1, 2).flatten(0, 1)[:length]

    names = ("scale", "softcap", "sliding_window", "alibi_slopes", "s_aux")
    settings = [kwargs[name] for name in names]
    for row, (length, start, end) in enumerate(spans(seq_lens, kwargs["query_start_loc"])):
        keys = read(kwargs["key_cache"], kwargs["k_scale"], row, length)
        values = read(kwargs["value_cache"], kwargs["v_scale"], row, length)
        output[start:end] = attend(query[start:end], keys, values, *settings)


@replaces
def mla_decode_kvcache_cpu(
    output: Tensor, query: Tensor, cache: Tensor, scale: float, table: Tensor, lengths: Tensor
) -> None:
    """Compute an MLA decoding step. Prefill uses vLLM's own torch code.

    The KV cache is [block, slot in block, channel], and a key's first channels are its value.
    """
    for row, length in enumerate(lengths.tolist()):
        keys = cache[table[row, : -(-length // cache.shape[1])].long()].flatten(0, 1)[:length]
        weights = (query[row].float() @ keys.float().T * scale).softmax(-1)
        output[row] = weights @ keys[:, : output.shape[-1]].float()
