"""Check that linear layers which an engine fuses into one matrix share a scheme and scales."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

from quant_pipeline.checkpoint.names import experts_name, fused_groups, fused_name
from quant_pipeline.engines.engine import Engine
from quant_pipeline.inspector.stored import StoredCheckpoint, StoredLinear
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding, Severity

RULE = rules.FUSED_AGREE


def check_fusion(
    checkpoint: StoredCheckpoint, scalars: dict[str, float], engine: Engine | None
) -> Iterator[Finding]:
    # An engine that fuses nothing can run such a checkpoint, but it would fail on other engines.
    severity: Severity = "error" if engine is None or engine.contract.fuses else "warning"
    fused = fused_groups(checkpoint.linears, str(checkpoint.config.get("model_type")))
    if engine:
        _add_groups_of_class(fused, checkpoint, engine)
    for group, members in _groups(checkpoint, lambda name: experts_name(name) or fused[name]):
        schemes = {_describe(member): member.name for member in members}
        if len(schemes) > 1:
            listing = ", ".join(f"{name} is {scheme}" for scheme, name in schemes.items())
            yield RULE.finding(
                severity,
                group,
                f"The layers of this fused group must share a scheme, but {listing}.",
            )

    # Most engines pick one of the differing input scales, which costs only a little range.
    strict = engine is not None and engine.contract.asserts_one_input_scale
    shared: dict[str, Severity] = {
        checkpoint.layout.GLOBAL_SCALE: severity,
        checkpoint.layout.INPUT_GLOBAL_SCALE: "error" if strict else "warning",
    }
    for group, members in _groups(checkpoint, fused.__getitem__):
        if not all(m.is_known and m.scheme and m.scheme.has_two_weight_scales for m in members):
            continue
        for leaf, level in shared.items():
            values = {
                name: scalars[name] for m in members if (name := f"{m.name}.{leaf}") in scalars
            }
            if values and not math.isclose(
                min(values.values()), max(values.values()), rel_tol=1e-5
            ):
                listing = ", ".join(f"{name} is {value:.4g}" for name, value in values.items())
                yield RULE.finding(
                    level, group, f"A fused group can have only one {leaf}, but {listing}."
                )
    if engine and engine.contract.shares_scalar_scales:
        yield from _check_kept_scale(checkpoint, scalars, engine)


def _check_kept_scale(
    checkpoint: StoredCheckpoint, scalars: dict[str, float], engine: Engine
) -> Iterator[Finding]:
    """Report a per-tensor weight scale that the engine replaces with another layer's."""
    first, *others = engine.contract.shares_scalar_scales
    for name in (name for name in checkpoint.known if name.endswith(first)):
        kept = scalars.get(f"{name}.weight_scale")
        for other in (f"{name.removesuffix(first)}{leaf}.weight_scale" for leaf in others):
            if kept and not math.isclose(kept, scalars.get(other, kept), rel_tol=1e-5):
                message = f"It is {scalars[other]:.4g}, but {engine} uses {first}'s, {kept:.4g}."
                yield RULE.error(other, message)


def _add_groups_of_class(
    groups: dict[str, str], checkpoint: StoredCheckpoint, engine: Engine
) -> None:
    """Merge, in `groups`, the layers that the engine's model class loads into one matrix."""
    built, first = engine.contract.model_class(checkpoint.config), dict[tuple[str, str], str]()
    for name in checkpoint.decoder_linears:
        place = None if experts_name(name) else built.place(name)
        if place and place in built.quantizable:
            groups[name] = first.setdefault((name.rpartition(".")[0], place), groups[name])


def _groups(
    checkpoint: StoredCheckpoint, group_of: Callable[[str], str]
) -> Iterator[tuple[str, list[StoredLinear]]]:
    """Yield each group with several members, under the engines' name for it if that is known."""
    groups = defaultdict(list)
    for name, linear in checkpoint.linears.items():
        groups[group_of(name)].append(linear)
    for group, members in groups.items():
        if len(members) > 1:
            yield fused_name(group.partition("+")[0]) or group, members


def _describe(linear: StoredLinear) -> str:
    if not linear.is_quantized:
        return "unquantized"
    return f"{linear.scheme.name} {linear.scheme.weights.block}" if linear.scheme else "undeclared"
