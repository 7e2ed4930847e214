"""Find the smallest plan whose KL divergence is within a limit."""

from collections.abc import Callable

from quant_pipeline.search.curve import Curve
from quant_pipeline.search.measurements import Measurement
from quant_pipeline.search.space import Plan

# An engine's KL differs from the simulated KL by about this fraction, because activation
# quantization amplifies small numerical differences.
MARGIN = 0.02
# A plan within this fraction below the target is not worth another measurement.
CLOSE_ENOUGH = 0.05
MAX_MEASUREMENTS = 6


def smallest_within(
    target: float,
    curve: Curve,
    uniform: Measurement,
    widest: Measurement,
    attempt: Callable[[Plan], Measurement],
) -> Measurement:
    """Approach the target KL from both sides. If no plan meets it, return the most precise one."""
    if uniform.kl <= target:
        return uniform
    best = widest if widest.kl <= target else attempt(widest.codes.plan)
    # `missed` is the highest progress that missed the target, and `correction` is the ratio of
    # measured to predicted KL for the last plan.
    missed, correction, misses = -1.0, 1.0, 0
    for _ in range(MAX_MEASUREMENTS):
        if best.kl >= (1 - CLOSE_ENOUGH) * target:
            break
        # Aim lower after each miss, so that the measurements don't all land just over the target.
        aim = target * (1 - CLOSE_ENOUGH / 2 * (1 + misses))
        plan = _untried_plan(curve, curve.bits_for(aim / correction), missed, best.codes.plan)
        if plan is None:
            break
        measurement = attempt(plan)
        correction = max(measurement.kl / curve.kl(plan), 1e-3)
        if measurement.kl <= target:
            best, misses = measurement, 0
        else:
            missed, misses = curve.progress(plan), misses + 1
    return best


def _untried_plan(curve: Curve, guess: float, missed: float, best: Plan) -> Plan | None:
    """Find a plan of about `guess` bits, smaller than `best` and more precise than every miss."""
    ceiling = curve.space.bits(best)
    guess = min(guess, ceiling)
    # Groups are promoted whole, so the guess may give no new plan. If so, move it to the ceiling.
    for share in (1, 15 / 16, 3 / 4, 1 / 2, 0):
        plan = curve.space.best_within(ceiling - share * (ceiling - guess) - 1e-9, curve.shares)
        if curve.progress(plan) > missed and curve.space.bits(plan) < ceiling:
            return plan
    return None
