"""The smallest plan within a limit on KL."""

import math
import statistics
from collections.abc import Callable

from quant_pipeline.search.curve import Curve
from quant_pipeline.search.space import Plan
from quant_pipeline.search.trials import Trial

# One-sided 95% of a normal distribution.
STANDARD_ERRORS = 1.645
# On little text, that much caution would buy a plan a fifth better than was asked for.
LEAST_MARGIN, MOST_MARGIN = 0.03, 0.08
# A plan this close below the target is not worth another measurement.
CLOSE_ENOUGH = 0.06
MOST_TRIALS = 6


def margin(sequence_kls: list[float], reported_sequences: int) -> float:
    """The share of the limit to leave unused, since the reported KL comes from other text."""
    mean = statistics.fmean(sequence_kls)
    if len(sequence_kls) < 2 or not mean > 0:
        return MOST_MARGIN
    spread = statistics.stdev(sequence_kls) / mean
    error = spread * math.sqrt(1 / len(sequence_kls) + 1 / reported_sequences)
    return min(max(STANDARD_ERRORS * error, LEAST_MARGIN), MOST_MARGIN)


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
