"""Paged attention, for vLLM's own CPU backends."""

from typing import Any

import torch
from torch import Tensor
from vllm import _cpu_ops
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.attention.backends.mla import cpu_mla

from quant_pipeline.serving.vllm_cpu.arithmetic import FP8, NotEmulatedError, to_fp8
from quant_pipeline.serving.vllm_cpu.batch import replaces, spans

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
        by_head = pages.transpose(0, 1).flatten(1, 2)[:, :length]
        return by_head.repeat_interleave(query.shape[1] // len(by_head), 0)

    for row, (length, start, end) in enumerate(spans(seq_lens, kwargs["query_start_loc"])):
        keys = read(kwargs["key_cache"], kwargs["k_scale"], row, length)
        values = read(kwargs["value_cache"], kwargs["v_scale"], row, length)
        scores = query[start:end].transpose(0, 1).float() @ keys.mT * kwargs["scale"]
        output[start:end] = (_weights(scores, **kwargs) @ values).transpose(0, 1)


def _weights(
    scores: Tensor,
    softcap: float,
    sliding_window: int,
    alibi_slopes: Tensor | None,
    s_aux: Tensor | None,
    **_: Any,
) -> Tensor:
    """Return attention weights from scores of shape [head, query, key].

    `s_aux` is each head's attention sink, which is a score that has no value.
    """
    queries, length = scores.shape[1:]
    behind = torch.arange(length - queries, length)[:, None] - torch.arange(length)
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * behind
    window = sliding_window if sliding_window > 0 else length
    scores = scores.masked_fill((behind < 0) | (behind >= window), -torch.inf)
    if s_aux is not None:
        scores = torch.cat([scores, s_aux.float()[:, None, None].expand(-1, queries, 1)], -1)
    return scores.softmax(-1)[..., :length]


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
