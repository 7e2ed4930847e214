"""The smallest plan within a limit on KL."""

from collections.abc import Callable

from quant_pipeline.search.curve import Curve
from quant_pipeline.search.space import Plan
from quant_pipeline.search.trials import Trial

# An engine's KL differs from the simulation's by about this share, since rounding is chaotic.
MARGIN = 0.02
# A plan this close below the target is not worth another measurement.
CLOSE_ENOUGH = 0.05
MOST_TRIALS = 6


def smallest_within(
    target: float, curve: Curve, uniform: Trial, widest: Trial, attempt: Callable[[Plan], Trial]
) -> Trial:
    """Close in on the target from both sides. If nothing meets it, the widest plan comes back."""
    if uniform.kl <= target:
        return uniform
    best = widest if widest.kl <= target else attempt(widest.codes.plan)
    # The most progress that has missed the target, and how far off the last prediction was.
    missed, correction, misses = -1.0, 1.0, 0
    for _ in range(MOST_TRIALS):
        if best.kl >= (1 - CLOSE_ENOUGH) * target:
            break
        # Aim lower after each miss, so that the trials don't all land just over the target.
        aim = target * (1 - CLOSE_ENOUGH / 2 * (1 + misses))
        plan = _untried_plan(curve, curve.bits_for(aim / correction), missed, best.codes.plan)
        if plan is None:
            break
        trial = attempt(plan)
        correction = max(trial.kl / curve.kl(plan), 1e-3)
        if trial.kl <= target:
            best, misses = trial, 0
        else:
            missed, misses = curve.progress(plan), misses + 1
    return best


def _untried_plan(curve: Curve, guess: float, missed: float, best: Plan) -> Plan | None:
    """A plan of about `guess` bits that is smaller than the best, and better than every miss."""
    ceiling = curve.space.bits(best)
    guess = min(guess, ceiling)
    # Groups come whole, so the guess may buy nothing new. Then move it towards the ceiling.
    for share in (1, 15 / 16, 3 / 4, 1 / 2, 0):
        plan = curve.space.best_within(ceiling - share * (ceiling - guess) - 1e-9, curve.shares)
        if curve.progress(plan) > missed and curve.space.bits(plan) < ceiling:
            return plan
    return None
