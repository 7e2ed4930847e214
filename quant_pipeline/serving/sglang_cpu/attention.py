"""SGLang's `torch_native` attention, with what it leaves out and its GPU backends have.

By itself it ignores soft-capping and KV cache scales, and has no sinks and no MLA prefill.
"""

from typing import Any

import torch
from sglang.srt.layers.attention import torch_native_backend
from sglang.srt.layers.attention.torch_native_backend import KVWriteLoc, TorchNativeAttnBackend
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.layers.rotary_embedding import factory
from sglang.srt.models.deepseek_common.attention_forward_methods import forward_mla
from torch import Tensor

from quant_pipeline.serving.torch_kernels import NotEmulatedError, attend, to_fp8


class CompleteTorchAttention(TorchNativeAttnBackend):
    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        self.is_latent = runner.use_mla_backend

    def forward_extend(self, *args: Any, **options: Any) -> Tensor:
        return self._attend(super().forward_extend, *args, **options)

    def forward_decode(self, *args: Any, **options: Any) -> Tensor:
        return self._attend(super().forward_decode, *args, **options)

    def _attend(
        self,
        native: Any,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        if unknown := [name for name, value in others.items() if value is not None]:
            raise NotEmulatedError(f"attention that is given {', '.join(unknown)}")
        if layer.is_cross_attention or layer.attn_type == AttentionType.ENCODER_ONLY:
            raise NotEmulatedError("attention that is not causal")
        cache = self.kv_layers.read(layer.layer_id)
        # The prefill of latent attention (MLA) expands keys and values, which aren't cached.
        expanded = self.is_latent and not save_kv_cache
        is_fp8 = cache.key().element_size() == 1
        if is_fp8 and self.is_latent:
            raise NotEmulatedError("an FP8 KV cache under latent attention")
        if not (expanded or is_fp8 or layer.logit_cap or sinks is not None):
            return native(q, k, v, layer, batch, save_kv_cache)

        k_scale, v_scale = (
            (layer.k_scale_float or 1, layer.v_scale_float or 1) if is_fp8 else (1, 1)
        )
        if save_kv_cache and k is not None and v is not None:
            new = (to_fp8(k, k_scale), to_fp8(v, v_scale)) if is_fp8 else (k, v)
            self.kv_layers.layer(layer.layer_id).store(layer, KVWriteLoc(batch.out_cache_loc), *new)
        counts = 1 if batch.forward_mode.is_decode() else batch.extend_seq_lens.tolist()
        queries = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim).split(counts)
        if expanded:
            assert k is not None and v is not None
            pairs = list(zip(k.split(counts), v.split(counts), strict=True))
        else:
            table = self.req_to_token_pool.req_to_token[batch.req_pool_indices]
            pairs = [
                (cache.key()[row[:n]].float() * k_scale, cache.value()[row[:n]].float() * v_scale)
                for row, n in zip(table, batch.seq_lens.tolist(), strict=True)
            ]
        # SGLang's window doesn't count the query's own token, and is -1 if there is none.
        window = (layer.sliding_window_size or -1) + 1
        outputs = [
            attend(query, *pair, layer.scaling, layer.logit_cap, window, sinks=sinks)
            for query, pair in zip(queries, pairs, strict=True)
        ]
        return torch.cat(outputs).flatten(1).to(q.dtype)


torch_native_backend.TorchNativeAttnBackend = CompleteTorchAttention
# An MLA decoding step multiplies by absorbed FP8 weights. Its activations stay unquantized here.
forward_mla.per_tensor_quant_mla_fp8 = lambda x, _: (x, 1)
forward_mla.bmm_fp8 = lambda x, weight, _, scale, dtype: (x.float() @ weight.float() * scale).to(
    dtype
)
# Build the rotary embeddings that a GPU would. SGLang's CPU variant has only DeepSeek's YaRN.
factory.get_rope_cpu = lambda *args: factory.get_rope(*args[:8])
