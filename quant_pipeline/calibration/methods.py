"""What each method does for each scheme. docs/formats-and-methods.md has the ablation."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from quant_pipeline.formats import Format
from quant_pipeline.formats.scheme import Scheme


@dataclass(frozen=True)
class Method:
    # The scales to fold, if any. "awq" searches one exponent, and "balance" fits every channel's.
    smoothing: Literal["awq", "balance"] | None = None
    # With `smoothing`: shift its scales to suit block scales that are powers of two.
    align_octaves: bool = False
    # Rounding.
    compensate: bool = False
    search_scales: bool = False
    # Search each block's scale once compensation has reached it, where the format gains by that.
    scales_on_arrival: bool = False
    descent_sweeps: int = 0
    damping: float = 2.0
    # Fit each linear to the original's output, from the inputs that it will really get.
    sequential: bool = False
    ridge: float = 16.0
    weigh_tokens: bool = True
    # With `sequential`: fit routed experts so too.
    sequential_experts: bool = True
    # From the whole model's gradients: weights for rows while smoothing and for tokens while
    # fitting, and a Hessian on the outputs' side too.
    weigh_rows: bool = False
    saliency: bool = False
    two_sided: bool = False

    @property
    def needs_gradients(self) -> bool:
        return self.weigh_rows or self.saliency or self.two_sided


# How each format of a mix is fitted.
Methods = Callable[[Format], Method]

RTN = Method()
GPTQ = Method(compensate=True, search_scales=True)
BEST = replace(GPTQ, descent_sweeps=1, sequential=True)

MAX = replace(
    BEST, scales_on_arrival=True, align_octaves=True, weigh_rows=True, saliency=True, two_sided=True
)

METHODS = {"rtn": RTN, "gptq": GPTQ, "best": BEST, "max": MAX}


def method_for(name: str, scheme: Scheme, fold: bool) -> Method:
    """Smoothing is the only step that rescales channels or changes an unquantized tensor."""
    method, weights = METHODS[name], scheme.weights
    # At 8 bits the error is the activations', which no rounding of weights removes.
    if method.sequential and weights.element.bits == 8:
        method = BEST
    # With E4M3's fine block scales, descent gains nothing on a whole model.
    if weights.scale_type == "e4m3":
        method = replace(method, descent_sweeps=0)
    return replace(method, smoothing="awq" if weights.awq else "balance") if fold else method
