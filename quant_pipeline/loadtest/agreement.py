"""The limits on how far an engine may be from the calibrated model.

Activation quantization is chaotic: a last-bit difference flips a code, and later layers then round
differently throughout. Two correct implementations therefore differ by about as much as each
differs from the original, and no fixed tolerance suits both fp8 and mxfp4. Tolerances are instead
multiples of the calibrated model's own error and noise. docs/engines.md has the measurements.
"""

import math
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

# kl compares whole distributions. log_probability is the absolute difference at each prompt token.
# regret is how much less likely a greedy choice is than the best token.
Measure = Literal["kl", "log_probability", "regret"]

# The engine and the calibrated model have independent rounding noise, so the distance between them
# can reach twice the calibrated model's error.
DISTANCE_RATIO = 2.0
# On average, a correct engine is no further from the original than the calibrated model is.
ERROR_RATIO = 1.25
# The differences that bfloat16 arithmetic causes by itself, in nats.
FLOORS = {"kl": 0.002, "log_probability": 0.03, "regret": 0.03}
STANDARD_ERRORS = 3
# The limit on the median KL when neither side quantizes activations.
WEIGHTS_DISTANCE_LIMIT = 0.01
# Limits as multiples of the simulated noise. The emulation's is measured. No GPU's kernels have
# been measured, so their limit is looser.
NOISE_RATIOS = {"emulated": 2.0, "ran": 4.0}


@dataclass(frozen=True)
class Agreement:
    """An engine compared with the calibrated model and the original, as mean nats per token."""

    measure: Measure
    tokens: int
    # The three distances: original to calibrated model, original to engine, and calibrated model to
    # engine.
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
        # Only the calibrated model's variance loosens the limits, so a broken engine can't.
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
    """Return an upper confidence bound on the mean, allowing for the choice of tokens."""
    return sample.mean().item() + STANDARD_ERRORS * sample.std().item() / math.sqrt(len(sample))
