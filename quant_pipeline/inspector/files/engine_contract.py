"""Check that an engine supports the checkpoint's formats, and applies all of its scales."""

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
    """Report a quantization config that the engine rejects, even if its layout is unknown to us."""
    # Supported methods change between versions, so another version's list would prove nothing.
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
                scheme.name, f"It is unknown whether {engine} supports this scheme in this layout."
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
                yield RULE.info(
                    name, f"With --gpu {gpu}, {engine} does not quantize the activations."
                )
    if obstacle := scheme_obstacle(engine, layout, served):
        yield RULE.error("config.json", f"{engine} {obstacle} ({contract.mixes_source}).")
    for scheme in checkpoint.declared.schemes:
        group, support = scheme.weights.block[1], contract.support(layout, scheme)
        required_group = isinstance(support, Serves) and support.group
        groups = (required_group,) if required_group else contract.int4_groups
        if (
            scheme.weights.is_integer
            and (group or required_group)
            and group not in (groups or (group,))
        ):
            sizes = f"int{scheme.weights.element.bits} group sizes of {groups}"
            yield RULE.error(scheme.name, f"{engine} supports {sizes}, but not {group}.")
    if checkpoint.declared.kv_cache:
        stored = {"quantization_config": {"quant_method": layout}}
        yield from cache_doubts(engine, checkpoint.config | stored)
    if not reads_layout(checkpoint, engine):
        for name, (linear, _) in checkpoint.known.items():
            if linear.codes and linear.codes.dtype == "F8_E4M3":
                yield rules.SCALES_CONSUMED.error(
                    f"{name}.weight_scale",
                    f"{engine} discards this scale, and runs on the unscaled codes.",
                )
    elif layout == MODELOPT:
        yield from _check_modelopt(checkpoint, engine, served)


def _check_modelopt(
    checkpoint: StoredCheckpoint, engine: Engine, served: set[Scheme]
) -> Iterator[Finding]:
    if checkpoint.modelopt_config is None or checkpoint.inline_config is None:
        absent = modelopt.CONFIG_FILE if checkpoint.inline_config else "quantization_config"
        yield rules.TENSORS_MATCH_SCHEME.warning(
            absent,
            "This config is missing, and some engine versions read no other.",
            "Write both configs.",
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
                yield RULE.error(
                    subject,
                    f"This tensor is missing, and {engine} requires it.",
                    "Store a vector of ones.",
                )
        elif not (applies and scheme.weights.awq and (stands_alone or experts_name(name))):
            yield rules.SCALES_CONSUMED.error(
                subject,
                f"{engine} never applies pre_quant_scale to this layer, so the AWQ scaling of its "
                "weights is not undone.",
                "Fold the scale into the preceding norm or linear layer.",
            )


def check_rotations(
    checkpoint: StoredCheckpoint, engine: Engine | None, tp: int
) -> Iterator[Finding]:
    declared, rule = checkpoint.declared, rules.SCALES_CONSUMED
    for rotation in declared.rotations:
        if not rotation.known:
            yield rule.unchecked(
                "transform_config",
                "Only plain Hadamard rotations of a layer's input can be checked.",
            )
        if engine is None or not engine.contract.fuses:
            yield rule.warning(
                "transform_config",
                "A plain from_pretrained ignores the rotation, so the model generates nonsense.",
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
                        f"{engine} can rotate a layer that has a bias only in {allowed}.",
                        "Quantize the model without a rotation, or in that format.",
                    )


def check_dtype(checkpoint: StoredCheckpoint, engine: Engine) -> Iterator[Finding]:
    """Report a config dtype, which loaders use by default, in which the engine would fail."""
    dtype, declared = declared_dtype(checkpoint.config), checkpoint.declared
    for scheme in declared.schemes:
        weights, support = scheme.weights.kind, engine.contract.support(declared.layout, scheme)
        # Servers run a float32 model in bfloat16.
        lacks_bfloat16 = (
            isinstance(support, Serves) and support.needs_bfloat16 and dtype == "float16"
        )
        if lacks_bfloat16 or dtype in engine.contract.failing_dtypes.get(
            (declared.layout, weights), ()
        ):
            yield rules.FIRST_FORWARD.error(
                "config.json: dtype",
                f"The dtype is {dtype}, in which {engine} fails on {weights.name} weights at the "
                "first forward pass.",
            )
