"""Check that the config marks a module as quantized if and only if it is stored quantized."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from quant_pipeline.checkpoint.config import is_tied, text_config
from quant_pipeline.checkpoint.integer_config import AWQ, GPTQ
from quant_pipeline.checkpoint.names import experts_name, fused_name, is_router
from quant_pipeline.engines import matching
from quant_pipeline.engines.contract import (
    COMPRESSED_TENSORS,
    MODELOPT,
    PLAIN_FP8,
    PLAIN_MXFP4,
    Matcher,
)
from quant_pipeline.engines.engine import CONTRACTS, Engine
from quant_pipeline.formats.scheme import Scheme
from quant_pipeline.inspector.layouts.declaration import FLOATS
from quant_pipeline.inspector.stored import StoredCheckpoint, decoder_layer, other_names
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding, Severity

RULE = rules.EXCLUSIONS_MATCH
# When no engine is named, match names as the library that defines the layout does.
_DEFAULT_MATCHING: dict[str, Matcher] = {
    COMPRESSED_TENSORS: matching.exact_or_regex,
    MODELOPT: matching.glob,
    PLAIN_MXFP4: matching.glob,
    PLAIN_FP8: matching.regex_prefix_or_suffix,
    **dict.fromkeys((GPTQ, AWQ), matching.substring),
}


def check_exclusions(checkpoint: StoredCheckpoint, engine: Engine | None) -> Iterator[Finding]:
    declared = checkpoint.declared
    matches = _DEFAULT_MATCHING.get(declared.layout)
    if engine:
        matches = engine.contract.matcher(declared.layout, declared.schemes)
    if matches is None:
        return
    loader = str(engine or "a loader")

    def is_excluded(names: list[str]) -> bool:
        return any(matches(name, declared.excluded) for name in names)

    quantized = [linear for linear in checkpoint.linears.values() if linear.is_quantized]
    for linear in quantized:
        name = linear.name
        names = [name, *filter(None, (fused_name(name), experts_name(name)))]
        if is_excluded(names if engine and engine.contract.fuses else [name]):
            pattern = next(p for p in declared.excluded if any(matches(n, [p]) for n in names))
            yield RULE.error(
                name,
                f"This layer is stored quantized, but {loader} matches it to the exclusion "
                f"{pattern!r}.",
            )
        elif linear.scheme is None:
            yield RULE.error(
                name, "This layer is stored quantized, but the config gives it no scheme."
            )
    if declared.schemes and not quantized and all(s.is_known for s in declared.schemes):
        yield rules.LAYERS_QUANTIZED.error(
            "config.json",
            "The config declares a quantized model, but no linear layer is stored quantized.",
        )
    for name, scheme in _unquantized(checkpoint):
        if scheme is None or not scheme.is_known or is_excluded(other_names(name)):
            continue
        if _needs_no_listing(checkpoint, name, engine):
            continue
        expected = scheme.weights.name
        message = (
            f"This layer is stored unquantized but is not excluded, so {loader} expects {expected}."
        )
        if ".experts." in name:
            yield rules.LAYERS_QUANTIZED.error(name, message)
        else:
            yield RULE.finding(_severity_if_unlisted(checkpoint, name, engine), name, message)


def _unquantized(checkpoint: StoredCheckpoint) -> Iterator[tuple[str, Scheme | None]]:
    """Yield each unquantized matrix, with the scheme that the config would assign to it."""
    scheme_for = checkpoint.declared.scheme_for
    for name, linear in checkpoint.linears.items():
        if not linear.is_quantized:
            yield name, linear.scheme
    for name, info in checkpoint.headers.items():
        parent, _, leaf = name.rpartition(".")
        if parent.endswith(".experts") and len(info.shape) == 3 and info.dtype in FLOATS:
            # Servers look up the scheme of stacked experts under the name of expert 0.
            first = f"{parent}.0.{leaf.replace('gate_up', 'gate')}"
            asked = other_names(first)
            if decoder_layer(name) and not _is_listed(checkpoint, asked):
                yield name, scheme_for([name, *asked])
    if is_tied(checkpoint.config) and not any(
        name.endswith("lm_head") for name in checkpoint.linears
    ):
        yield "lm_head", scheme_for(["lm_head"])


def _is_listed(checkpoint: StoredCheckpoint, names: list[str]) -> bool:
    declared = checkpoint.declared
    return any(_DEFAULT_MATCHING[declared.layout](name, declared.excluded) for name in names)


def _needs_no_listing(checkpoint: StoredCheckpoint, name: str, engine: Engine | None) -> bool:
    """Return whether an unquantized layer loads correctly without being in the exclusion list."""
    contracts = [engine.contract] if engine else []
    if checkpoint.declared.layout == PLAIN_FP8:
        # Vision encoders are excluded as a whole, and we have not read how each engine builds them.
        if not decoder_layer(name) and _is_listed(checkpoint, other_names(name)):
            return True
        # No library defines this layout, and publishers exclude only what servers need excluded.
        contracts = contracts or list(CONTRACTS.values())
    classes = (contract.model_class(checkpoint.config) for contract in contracts)
    if name in checkpoint.decoder_linears and any(c.leaves_unquantized(name) for c in classes):
        return True
    return any(
        exclusion.always
        and exclusion.model(checkpoint.config)
        and fnmatchcase(name, exclusion.glob)
        for contract in contracts
        for exclusion in contract.exclusions
    )


def _severity_if_unlisted(
    checkpoint: StoredCheckpoint, name: str, engine: Engine | None
) -> Severity:
    """Rate an unquantized layer that the exclusion list omits.

    It is only a warning if the loader might never try to quantize that layer.
    """
    exempt = engine.contract.never_quantizes.get(checkpoint.declared.layout, ()) if engine else ()
    if name.endswith("lm_head"):
        return "warning" if "head" in exempt else "error"
    if is_router(name):
        if engine is None:
            return "error"
        built = engine.contract.model_class(checkpoint.config)
        is_studied = engine.contract.studied(checkpoint.config)
        is_linear = is_studied if built.unread else built.place(name) in built.quantizable
        return "error" if is_linear and "router" not in exempt else "warning"
    layer = decoder_layer(name)
    depth = text_config(checkpoint.config).get("num_hidden_layers")
    is_mtp = "mtp" in name or (layer and depth and layer[1] >= depth)
    # MTP layers are loaded only for speculative decoding.
    return "warning" if is_mtp else "error"
