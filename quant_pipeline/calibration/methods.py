"""The steps that each `--method` takes. docs/formats-and-methods.md has the ablation."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from quant_pipeline.formats import Format
from quant_pipeline.formats.scheme import Scheme


@dataclass(frozen=True)
class Method:
    # How to choose smoothing scales, if any. "awq" searches one exponent for all channels, and
    # "balance" optimizes each channel's scale.
    smoothing: Literal["awq", "balance"] | None = None
    # With `smoothing`, adjust its scales to suit MX's power-of-two block scales.
    align_octaves: bool = False
    # Use GPTQ's error compensation instead of RTN.
    compensate: bool = False
    # Search each block's scale for the least weighted error, instead of deriving it from the amax.
    search_scales: bool = False
    # Choose each block's scale when GPTQ reaches the block, in formats that gain by it. This is the
    # opposite of GPTQ's `static_groups`.
    dynamic_groups: bool = False
    # The number of coordinate descent sweeps after GPTQ.
    descent_sweeps: int = 0
    # Hessian damping, which is multiplied by the ratio of columns to calibration tokens.
    damping: float = 2.0
    # Fit each linear layer to the original's output, from its inputs in the quantized model.
    sequential: bool = False
    # The ridge penalty of that regression, scaled like `damping`.
    ridge: float = 16.0
    # Down-weight tokens with outlier norms in the Hessian.
    weigh_tokens: bool = True
    # With `sequential`, also fit the routed experts sequentially.
    sequential_experts: bool = True
    # These three use the whole model's gradients: to weight rows during smoothing, to weight tokens
    # during fitting, and to add a second Hessian on the output side.
    weigh_rows: bool = False
    saliency: bool = False
    two_sided: bool = False

    @property
    def needs_gradients(self) -> bool:
        return self.weigh_rows or self.saliency or self.two_sided


# Returns the method for each format of a mixed plan.
Methods = Callable[[Format], Method]

RTN = Method()
GPTQ = Method(compensate=True, search_scales=True)
BEST = replace(GPTQ, descent_sweeps=1, sequential=True)

MAX = replace(
    BEST, dynamic_groups=True, align_octaves=True, weigh_rows=True, saliency=True, two_sided=True
)

METHODS = {"rtn": RTN, "gptq": GPTQ, "best": BEST, "max": MAX}


def method_for(name: str, scheme: Scheme, fold: bool) -> Method:
    """Adapt the named method to a scheme, and add smoothing if `fold` is set.

    Smoothing is the only step that rescales channels or changes an unquantized tensor.
    """
    method, weights = METHODS[name], scheme.weights
    # At 8 bits activation error dominates, so the extra weight optimization of `max` gains nothing.
    if method.sequential and weights.element.bits == 8:
        method = BEST
    # With fine-grained E4M3 block scales, coordinate descent gains nothing on a whole model.
    if weights.scale_type == "e4m3":
        method = replace(method, descent_sweeps=0)
    # Without smoothing, more of the error of NVFP4's activations can be predicted and removed.
    if not fold and scheme.inputs and scheme.inputs.scale_type == "e4m3":
        method = replace(method, ridge=4.0)
    return replace(method, smoothing="awq" if weights.awq else "balance") if fold else method
