"""Detect whether a stored output head is a copy of the embeddings, whatever the config says."""

from collections.abc import Mapping

from quant_pipeline.checkpoint.files import TensorInfo, same_values
from quant_pipeline.checkpoint.names import decoder_layer

_HEAD = ("lm_head.weight",)
_EMBEDDINGS = tuple(
    f"{module}.weight"
    for module in ("embed_tokens", "wte", "word_embeddings", "tok_embeddings", ".embeddings")
)


def own_head(headers: Mapping[str, TensorInfo]) -> str | None:
    """Return the name of the stored head, or None if it is absent or a copy of the embeddings."""
    head, embeddings = _outermost(headers, _HEAD), _outermost(headers, _EMBEDDINGS)
    is_copy = head and embeddings and same_values(headers[head], headers[embeddings])
    return None if is_copy else head


def _outermost(headers: Mapping[str, TensorInfo], endings: tuple[str, ...]) -> str | None:
    """Return the main model's tensor with one of these endings, ignoring those of MTP layers."""
    names = (name for name in headers if name.endswith(endings))
    return min((n for n in names if not decoder_layer(n) and "mtp" not in n), key=len, default=None)
