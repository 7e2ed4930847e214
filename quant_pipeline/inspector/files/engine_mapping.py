"""Check that the engine's class and weight mapper for this architecture can load every layer."""

import math
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase

from quant_pipeline.checkpoint.config import is_tied, text_config
from quant_pipeline.checkpoint.names import experts_name
from quant_pipeline.checkpoint.optional_parts import OptionalParts
from quant_pipeline.engines.contract import BUILT_UNQUANTIZED, PLAIN_FP8
from quant_pipeline.engines.engine import Engine
from quant_pipeline.engines.mix import Mix, unlike_experts, weights_of
from quant_pipeline.engines.serving import broken_limits, engine_aliases
from quant_pipeline.formats.scheme import FP8_BLOCKS
from quant_pipeline.inspector.stored import StoredCheckpoint, decoder_layer, other_names
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding

RULE = rules.ENGINE_ARCHITECTURE
FP8_BLOCK = 128


def check_mapping(
    checkpoint: StoredCheckpoint, engine: Engine, tp: int, gpu: str | None
) -> Iterator[Finding]:
    yield from _check_mix(checkpoint, engine, gpu)
    yield from _check_placeholders(checkpoint, engine)
    yield from _check_exclusions(checkpoint, engine, tp)
    yield from _check_model_class(checkpoint, engine)
    yield from _check_aliases(checkpoint, engine)
    yield from check_mtp_layer(checkpoint, engine)
    yield from _check_scalar_scales(checkpoint, engine)


def _check_mix(checkpoint: StoredCheckpoint, engine: Engine, gpu: str | None) -> Iterator[Finding]:
    schemes = {
        name: linear.scheme if linear.is_quantized else None
        for name, linear in checkpoint.decoder_linears.items()
    }
    experts = {name: scheme for name, scheme in schemes.items() if experts_name(name)}
    dense = {scheme for name, scheme in schemes.items() if scheme and name not in experts}
    head = checkpoint.quantized_head
    mix = Mix(dense, {*experts.values()}, checkpoint.known[head][1] if head else None)
    mix = replace(mix, unlike_experts=unlike_experts(schemes))
    layout, config = checkpoint.declared.layout, checkpoint.config
    headless = broken_limits(engine, layout, replace(mix, head=None), config, gpu)
    for limit in broken_limits(engine, layout, mix, config, gpu):
        if all(limit.unless_stored in linear.tensors for linear, _ in checkpoint.known.values()):
            continue
        first = next(map(experts_name, experts), None) if limit in headless else head
        yield RULE.finding(
            "warning" if limit.inferred else "error",
            first or "config.json",
            f"{engine} {limit.reason} ({limit.source}).",
            "Serve it on another engine, or choose another format.",
        )
    if head and is_tied(config):
        yield rules.SCALES_CONSUMED.error(
            head,
            "The output head is stored quantized, but config.json ties it to the embeddings, so "
            f"{engine} either ignores it or fails.",
            "Set tie_word_embeddings to false.",
        )


def _check_placeholders(checkpoint: StoredCheckpoint, engine: Engine) -> Iterator[Finding]:
    for placeholder in engine.contract.placeholders:
        if not placeholder.model(checkpoint.config):
            continue
        for name, (linear, scheme) in checkpoint.known.items():
            scale = linear.tensors.get("weight_scale")
            if (
                placeholder.tensor in linear.tensors
                or not scale
                or scheme.weights.kind is FP8_BLOCKS
            ):
                continue
            blocks = math.ceil(checkpoint.dimensions(name)[0] / FP8_BLOCK)
            yield RULE.finding(
                # The failure was reported for int4. For other formats it is inferred from the
                # source.
                "error" if scheme.weights.is_integer else "warning",
                f"{name}.weight_scale",
                f"{engine} {placeholder.reason}. It then expects {blocks} rows, one for every "
                f"{FP8_BLOCK} outputs, and finds the shape {scale.shape} ({placeholder.source}).",
                f"Use a later version, or quantize with `quant-pipeline run --engine {engine}`, "
                f"which adds a placeholder {placeholder.tensor} (unverified on that version).",
            )


def _check_exclusions(checkpoint: StoredCheckpoint, engine: Engine, tp: int) -> Iterator[Finding]:
    for exclusion in engine.contract.exclusions_for(checkpoint.config, tp):
        for name, (linear, scheme) in checkpoint.known.items():
            kind = scheme.weights.kind
            fails = kind in exclusion.weights and kind not in exclusion.loads
            if fails and fnmatchcase(name, exclusion.glob):
                outputs = checkpoint.dimensions(name)[0]
                yield RULE.finding(
                    "warning" if exclusion.inferred else "error",
                    name,
                    f"{engine} {exclusion.reason}. This layer has {outputs} outputs, stored as "
                    f"{linear.codes and linear.codes.shape} ({exclusion.source}).",
                    f"Exclude {exclusion.glob} from quantization, as `quant-pipeline run` does.",
                )


def _check_model_class(checkpoint: StoredCheckpoint, engine: Engine) -> Iterator[Finding]:
    model_class = engine.contract.model_class(checkpoint.config)
    globs = [entry.glob for entry in engine.contract.exclusions_for(checkpoint.config)]
    for name, linear in checkpoint.decoder_linears.items():
        if not linear.is_quantized or any(fnmatchcase(name, glob) for glob in globs):
            continue
        if model_class.leaves_unquantized(name):
            yield RULE.finding(
                # Some loaders dequantize the FP8 of a model's publisher, and the table doesn't say
                # which.
                "warning" if checkpoint.declared.layout == PLAIN_FP8 else "error",
                name,
                f"{engine} {BUILT_UNQUANTIZED}, as {model_class.place(name)}.",
                "Exclude this layer from quantization, as `quant-pipeline run` does.",
            )
    for name, linear in checkpoint.linears.items() if model_class.plain_embeddings else ():
        if name.endswith("embed_tokens") and linear.is_quantized and not decoder_layer(name):
            message = (
                f"{engine} builds this model's embeddings unquantized, whatever the config says."
            )
            yield RULE.error(name, message, "Exclude the embeddings from quantization.")


def _check_aliases(checkpoint: StoredCheckpoint, engine: Engine) -> Iterator[Finding]:
    """Report layers that the config treats differently under the engine's own name for them."""
    declared = checkpoint.declared
    matches = engine.contract.excludes[declared.layout]
    for name, linear in checkpoint.linears.items():
        aliases = engine_aliases([engine], declared.layout, checkpoint.config, name, optional=False)
        for alias in aliases if decoder_layer(name) else ():
            built = None if matches(alias, declared.excluded) else declared.scheme_for([alias])
            if built != (linear.scheme if linear.is_quantized else None):
                yield RULE.error(
                    name,
                    f"{engine} renames this layer to {alias}, and so builds it "
                    f"{f'as {built.name}' if built else 'unquantized'}.",
                    "List the layer under that name too in the quantization config.",
                )


def check_mtp_layer(checkpoint: StoredCheckpoint, engine: Engine) -> Iterator[Finding]:
    """Report an MTP layer that the engine builds in another scheme than the one it is stored in."""
    declared, mtp = checkpoint.declared, engine.contract.mtp_layer
    matches = engine.contract.matcher(declared.layout, declared.schemes)
    if not (mtp and matches and OptionalParts(checkpoint.config).mtp_layers):
        return
    depth = text_config(checkpoint.config).get("num_hidden_layers")
    excluded = list(declared.excluded)
    for model, name in mtp.translated:
        if model(checkpoint.config):
            excluded = [pattern.replace(name, mtp.name) for pattern in excluded]
    weights = weights_of(declared.schemes)
    is_plain = any(
        layout == declared.layout and weights == {kind} for layout, kind in mtp.unquantized_with
    )
    # One projection of attention and one of an expert stand for the layer.
    for path in ("self_attn.o_proj", "mlp.experts.0.down_proj"):
        if (linear := checkpoint.linears.get(f"model.layers.{depth}.{path}")) is None:
            continue
        names = other_names(f"{mtp.name}.{path}")
        is_skipped = is_plain or any(matches(name, excluded) for name in names)
        built = None if is_skipped else declared.scheme_for(names)
        if (built is not None) != linear.is_quantized:
            fix = f"Add {mtp.name} and the modules in it to the config's exclusions."
            yield RULE.error(
                linear.name,
                f"For speculative decoding, {engine} builds this MTP layer as {mtp.name}, and so "
                f"{f'expects {built.weights.name}' if built else 'expects it unquantized'} "
                f"({mtp.source}).",
                fix if built else "Quantize again, and leave the MTP layer unquantized.",
            )


def _check_scalar_scales(checkpoint: StoredCheckpoint, engine: Engine) -> Iterator[Finding]:
    """Report per-tensor scales with an axis, in a fused group whose scales the engine joins."""
    members = engine.contract.shares_scalar_scales
    for name, (linear, _) in checkpoint.known.items():
        if not name.endswith(members[:1]):
            continue
        for leaf, info in linear.tensors.items():
            if "scale" in leaf and info.shape and math.prod(info.shape) == 1:
                yield RULE.error(
                    f"{name}.{leaf}",
                    f"{engine} concatenates the scales of {' and '.join(members)} unless they have "
                    f"no axes, and then fails. This one has the shape {info.shape}.",
                    "Store the per-tensor scales of these layers with the shape ().",
                )
