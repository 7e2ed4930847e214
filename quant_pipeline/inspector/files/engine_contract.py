"""Whether one engine reads the checkpoint's formats, and reads all of them."""

from collections.abc import Iterator

from quant_pipeline.checkpoint.config import declared_dtype
from quant_pipeline.checkpoint.names import experts_name, fused_name
from quant_pipeline.engines.contract import MODELOPT, Rejects, Serves
from quant_pipeline.engines.doubts import LOAD_TEST_IT, cache_doubts
from quant_pipeline.engines.engine import Engine
from quant_pipeline.engines.serving import is_weight_only, rotation_obstacle, scheme_obstacle
from quant_pipeline.formats.scheme import Scheme
from quant_pipeline.inspector.layouts import modelopt
from quant_pipeline.inspector.stored import StoredCheckpoint
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding

RULE = rules.ENGINE_FORMAT


def reads_layout(checkpoint: StoredCheckpoint, engine: Engine) -> bool:
    return checkpoint.declared.layout in engine.contract.excludes


def check_limits(checkpoint: StoredCheckpoint, engine: Engine) -> Iterator[Finding]:
    """What an engine rejects in a config, also in a layout whose tensors the rules can't read."""
    # Releases add and drop methods, so another's list would prove nothing.
    if not engine.was_read or checkpoint.method in (None, "unnamed"):
        return
    legacy = (checkpoint.modelopt_config or {}).get("quantization")
    parts = (part for part in (legacy, checkpoint.inline_config) if isinstance(part, dict))
    config = {key: value for part in parts for key, value in part.items()}
    method = str(checkpoint.method).lower()
    for limit in engine.contract.config_limits:
        if limit.applies(config | {"quant_method": method}):
            subject = f"quantization_config: {config.get('quant_algo') or method}"
            yield RULE.error(subject, f"{engine} {limit.reason} ({limit.source}).")


def check_formats(
    checkpoint: StoredCheckpoint, engine: Engine, gpu: str | None
) -> Iterator[Finding]:
    layout, contract = checkpoint.declared.layout, engine.contract
    served = set()
    for scheme in checkpoint.declared.schemes:
        name, support = scheme.weights.name, contract.support(layout, scheme)
        if support is None and reads_layout(checkpoint, engine):
            yield RULE.unchecked(
                scheme.name, f"Whether {engine} reads it in this layout is unknown."
            )
        elif support is None:
            yield RULE.error(scheme.name, f"{engine} has no loader for the {layout} layout.")
        elif obstacle := scheme_obstacle(engine, layout, [scheme], gpu):
            yield RULE.error(scheme.name, f"{engine} {obstacle} ({support.source}).")
        else:
            served.add(scheme)
            if isinstance(support, Serves) and support.doubt:
                message = f"{engine} {support.doubt} ({support.source})."
                yield RULE.warning(scheme.name, message, LOAD_TEST_IT)
            if gpu and is_weight_only(engine, layout, scheme, gpu):
                yield RULE.info(name, f"With --gpu {gpu}, {engine} leaves its inputs unquantized.")
    if obstacle := scheme_obstacle(engine, layout, served):
        yield RULE.error("config.json", f"{engine} {obstacle} ({contract.mixes_source}).")
    for scheme in checkpoint.declared.schemes:
        group, support = scheme.weights.block[1], contract.support(layout, scheme)
        only = isinstance(support, Serves) and support.group
        groups = (only,) if only else contract.int4_groups
        if scheme.weights.is_integer and (group or only) and group not in (groups or (group,)):
            yield RULE.error(scheme.name, f"{engine} takes int4 groups of {groups}, not {group}.")
    if checkpoint.declared.cache:
        yield from cache_doubts(engine, checkpoint.config)
    if not reads_layout(checkpoint, engine):
        for name, (linear, _) in checkpoint.known.items():
            if linear.codes and linear.codes.dtype == "F8_E4M3":
                yield rules.SCALES_CONSUMED.error(
                    f"{name}.weight_scale", f"{engine} discards it, and runs on the bare codes."
                )
    elif layout == MODELOPT:
        yield from _check_modelopt(checkpoint, engine, served)


def _check_modelopt(
    checkpoint: StoredCheckpoint, engine: Engine, served: set[Scheme]
) -> Iterator[Finding]:
    if checkpoint.modelopt_config is None or checkpoint.inline_config is None:
        absent = modelopt.CONFIG_FILE if checkpoint.inline_config else "quantization_config"
        yield rules.TENSORS_MATCH_SCHEME.warning(
            absent, "It is missing, and some releases read only it.", "Write both configs."
        )
    applies = engine.contract.reads_pre_quant_scale
    for name, (linear, scheme) in checkpoint.known.items():
        subject = f"{name}.pre_quant_scale"
        stands_alone = not fused_name(name) and not experts_name(name)
        if scheme not in served:
            continue
        if "pre_quant_scale" not in linear.tensors:
            is_w4a8_expert = experts_name(name) and scheme.inputs
            if applies and (stands_alone or is_w4a8_expert) and scheme.weights.is_integer:
                yield RULE.error(subject, f"{engine} requires it.", "Store a vector of ones.")
        elif not (applies and scheme.weights.awq and (stands_alone or experts_name(name))):
            yield rules.SCALES_CONSUMED.error(
                subject,
                f"{engine} never applies it to this layer, so the smoothing is not undone.",
                "Fold it into the norm or the layer before.",
            )


def check_rotations(
    checkpoint: StoredCheckpoint, engine: Engine | None, tp: int
) -> Iterator[Finding]:
    declared, rule = checkpoint.declared, rules.SCALES_CONSUMED
    for rotation in declared.rotations:
        if not rotation.known:
            yield rule.unchecked(
                "transform_config", "Only plain Hadamard input rotations are read."
            )
        if engine is None or not engine.contract.fuses:
            yield rule.warning(
                "transform_config",
                "A bare from_pretrained ignores it, and the model then talks nonsense.",
                "Serve on vLLM, or apply the online transforms after loading.",
            )
        elif isinstance(support := engine.contract.rotation, Rejects):
            yield rule.error("transform_config", f"{engine} {support.reason} ({support.source}).")
        elif rotation.known:
            if reason := rotation_obstacle(engine, declared.layout, tp):
                yield RULE.error("transform_config", f"{engine} {reason}.")
            with_bias = engine.contract.rotates_with_bias
            for name, (linear, scheme) in checkpoint.known.items():
                if name.endswith(engine.contract.cannot_rotate) and rotation.applies_to(name):
                    yield RULE.error(name, f"{engine} fails to load this layer with a rotation.")
                biased = "bias" in linear.tensors and rotation.applies_to(name)
                if biased and with_bias is not None and scheme.weights.kind not in with_bias:
                    allowed = " or ".join(weights.name for weights in with_bias)
                    yield rules.ENGINE_ARCHITECTURE.error(
                        name,
                        f"{engine} rotates a biased layer only in {allowed}.",
                        "Quantize it without a rotation, or in that format.",
                    )


def check_dtype(checkpoint: StoredCheckpoint, engine: Engine) -> Iterator[Finding]:
    """A loader's default dtype is the config's."""
    dtype, declared = declared_dtype(checkpoint.config), checkpoint.declared
    for scheme in declared.schemes:
        weights, support = scheme.weights.kind, engine.contract.support(declared.layout, scheme)
        # Servers run a float32 model in bfloat16.
        other = isinstance(support, Serves) and support.needs_bfloat16 and dtype == "float16"
        if other or dtype in engine.contract.failing_dtypes.get((declared.layout, weights), ()):
            yield rules.FIRST_FORWARD.error(
                "config.json: dtype",
                f"It is {dtype}, in which {engine} fails on {weights.name} at the first forward.",
            )
