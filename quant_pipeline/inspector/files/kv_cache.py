"""Check that the scales of a quantized KV cache are where loaders look for them."""

from collections.abc import Iterator

from quant_pipeline.inspector.stored import StoredCheckpoint
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding

RULE = rules.SCALES_CONSUMED
_MAKES_KEYS = ("k_proj", "qkv_proj", "query_key_value", "kv_b_proj")


def attention_modules(checkpoint: StoredCheckpoint, layer: int) -> list[str]:
    """Return a decoder layer's attention modules, recognized by their key projections."""
    paths = (name.rpartition(".") for name in checkpoint.names_by_layer.get(layer, ()))
    return [parent for parent, _, leaf in paths if leaf in _MAKES_KEYS]


def check_kv_cache(checkpoint: StoredCheckpoint) -> Iterator[Finding]:
    cache, leaves = checkpoint.declared.kv_cache, checkpoint.layout.CACHE_SCALES
    modules = [
        m for layer in checkpoint.names_by_layer for m in attention_modules(checkpoint, layer)
    ]
    expected = {f"{module}.{leaf}": None for module in modules for leaf in leaves}
    inside = tuple(f"{module}." for module in modules)
    # Collect everything in an attention module that looks like a KV cache scale.
    found = [
        name
        for name in checkpoint.headers
        if name in expected
        or (_looks_like_cache_scale(checkpoint, name) and name.startswith(inside))
    ]
    if cache is None:
        for name in found:
            yield RULE.warning(
                name, "The config declares no quantized KV cache, so this scale is unused."
            )
        return
    if cache != "fp8":
        yield RULE.unchecked("kv_cache_scheme", f"A KV cache in {cache} can't be checked.")
        return
    for name in found:
        if name not in expected:
            yield RULE.error(name, f"Loaders of this layout read only {' and '.join(leaves)}.")
    for name in expected:
        if name not in checkpoint.headers and checkpoint.is_in_decoder(name):
            # If no scale at all is stored, the publisher may have intended every scale to be 1.
            yield RULE.finding(
                "error" if found else "warning",
                name,
                "This scale is missing, so engines cast the KV cache to FP8 with a scale of 1.",
                "Calibrate the KV cache scales, or declare no quantized KV cache.",
            )


def _looks_like_cache_scale(checkpoint: StoredCheckpoint, name: str) -> bool:
    module, _, leaf = name.rpartition(".")
    if module in checkpoint.linears:
        return leaf in ("k_scale", "v_scale")
    return "scale" in leaf and leaf.startswith(("k", "v"))
