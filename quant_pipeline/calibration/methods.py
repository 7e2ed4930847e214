"""What each method does for each format. docs/formats-and-methods.md has the ablation."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Method:
    # Folds. "awq" searches one exponent, and "balance" fits every channel's scale.
    smoothing: Literal["awq", "balance"] | None = None
    rotate_heads: bool = False
    # Rounding.
    compensate: bool = False
    search_scales: bool = False
    descent_sweeps: int = 0
    damping: float = 2.0
    # Fit each linear to the original's output, from the inputs that it will really get.
    sequential: bool = False
    ridge: float = 16.0
    weigh_tokens: bool = True


RTN = Method()
GPTQ = Method(compensate=True, search_scales=True)
BEST = replace(GPTQ, smoothing="balance", descent_sweeps=1, sequential=True)

METHODS = {"rtn": RTN, "gptq": GPTQ, "best": BEST}
BY_FORMAT = {
    ("rtn", "int4_awq"): replace(RTN, smoothing="awq"),
    ("gptq", "int4_awq"): replace(GPTQ, smoothing="awq"),
    ("best", "int4_awq"): replace(BEST, smoothing="awq"),
    ("best", "nvfp4"): replace(BEST, descent_sweeps=0),
    ("best", "fp8"): replace(BEST, smoothing=None, rotate_heads=True),
    ("best", "mxfp8"): replace(BEST, smoothing=None, rotate_heads=True),
}


def method_for(method: str, format: str) -> Method:
    return BY_FORMAT.get((method, format), METHODS[method])
