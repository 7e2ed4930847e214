"""The checks on the result of a mixed-precision search."""

import math
from collections.abc import Mapping

from quant_pipeline.formats import SOURCE
from quant_pipeline.models.inventory import Inventory
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding
from quant_pipeline.schema.steps import SEARCH


def search_checks(**findings: list[Finding]) -> dict[str, list[Finding]]:
    return {name: [] for name in SEARCH.checks} | findings


def check_loss(loss: float | None, gains: Mapping[str, float]) -> list[Finding]:
    rule = rules.CALIBRATION_PATH
    if loss is None:
        message = "The scored model returns no loss, as a backbone without its output head does."
        return [rule.error("loss", message, "Score the model that has the output head.")]
    fix = "Look for weights that are not finite in the source, or use a bfloat16 copy of it."
    if not math.isfinite(loss):
        return [rule.error("loss", f"The scored model's loss is {loss}.", fix)]
    return rules.summarized(
        rule.error(group, f"Its sensitivity score is {gain}.", fix)
        for group, gain in gains.items()
        if not math.isfinite(gain)
    )


def check_bits(bits: float, budget: float | None, option: str = "--bits") -> list[Finding]:
    if budget is None or bits <= budget:
        return []
    message = f"The plan takes {bits:.4f} bits per weight, and the budget is {budget:g}."
    return [rules.BIT_BUDGET.error("plan", message, f"Raise {option}, or exclude less.")]


def check_kl(kl: float, bits: float, limit: float | None) -> list[Finding]:
    """Check the `--max-kl` limit. The search exceeds it only when even its best plan does."""
    if limit is None or kl <= limit:
        return []
    message = (
        f"No plan meets --max-kl {limit:g}. The best KL possible is {kl:.4g}, at {bits:.2f} bits."
    )
    fix = "Raise --max-kl, or start from a higher-precision format."
    return [rules.QUALITY_BUDGET.error("plan", message, fix)]


def check_groups(inventory: Inventory, plan: Mapping[str, str]) -> list[Finding]:
    formats: dict[str, set[str]] = {}
    for linear in inventory.linears.values():
        formats.setdefault(linear.group, set()).add(plan.get(linear.name, SOURCE))
    return rules.summarized(
        rules.FUSED_AGREE.error(group, f"Its members are in {' and '.join(sorted(group_formats))}.")
        for group, group_formats in formats.items()
        if len(group_formats) > 1
    )
