"""How near an engine must be to the plan.

Rounding activations is chaotic: a last-bit difference flips a code, and later layers then round
differently throughout. Two correct implementations therefore differ by about as much as each
differs from the original, and no fixed tolerance suits both fp8 and mxfp4. Tolerances are
multiples of the plan's own error and noise instead. docs/engines.md has the measurements.
"""

import math
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

# kl: whole distributions. log_probability: the absolute difference at each prompt token.
# regret: how much less likely a greedy choice is than the best one.
Measure = Literal["kl", "log_probability", "regret"]

# Independent rounding noise in the engine and in the plan adds up to twice the plan's error.
DISTANCE_RATIO = 2.0
# A correct engine is, on average, no further from the original than the plan is.
ERROR_RATIO = 1.25
# What bfloat16 arithmetic alone does, in nats.
FLOORS = {"kl": 0.002, "log_probability": 0.03, "regret": 0.03}
STANDARD_ERRORS = 3
# For the median KL with activations left unrounded on both sides.
WEIGHTS_DISTANCE_LIMIT = 0.01
# Times the simulated noise. The first is measured; no GPU's kernels have been, so theirs is wider.
NOISE_RATIOS = {"emulated": 2.0, "ran": 4.0}


@dataclass(frozen=True)
class Agreement:
    """Means over tokens, in nats."""

    measure: Measure
    tokens: int
    # From the original to the plan, from the original to the engine, from the plan to the engine.
    plan_error: float
    engine_error: float
    distance: float
    engine_error_limit: float
    distance_limit: float

    @classmethod
    def from_tokens(
        cls,
        measure: Measure,
        plan_error: Tensor,
        engine_error: Tensor,
        distance: Tensor,
        *,
        noise_limit: float = math.inf,
    ) -> "Agreement":
        # Only the plan's spread widens the limits: a broken engine must not widen its own.
        expected = mean_at_most(plan_error)
        return cls(
            measure,
            tokens=len(plan_error),
            plan_error=plan_error.mean().item(),
            engine_error=engine_error.mean().item(),
            distance=distance.mean().item(),
            engine_error_limit=ERROR_RATIO * expected + FLOORS[measure],
            distance_limit=min(DISTANCE_RATIO * expected + FLOORS[measure], noise_limit),
        )

    @property
    def holds(self) -> bool:
        return self.engine_error <= self.engine_error_limit and self.distance <= self.distance_limit


@dataclass(frozen=True)
class Distance:
    """The mean absolute difference of a server's log probabilities from simulated ones, in nats."""

    tokens: int
    distance: float
    distance_limit: float

    @property
    def holds(self) -> bool:
        return self.distance <= self.distance_limit


def mean_at_most(sample: Tensor) -> float:
    """The mean that other tokens might have given."""
    return sample.mean().item() + STANDARD_ERRORS * sample.std().item() / math.sqrt(len(sample))
