"""What calibration needs to know of the inputs that a layer's linears get."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from quant_pipeline.calibration.gptq import accumulate_hessian, symmetric
from quant_pipeline.calibration.tracing import Wiring
from quant_pipeline.models.layer import FusedLinears, LayerHook, Transform
from quant_pipeline.models.memory import keep

# A token whose input is this many times the median's size counts as if it were no larger.
# Attention sinks are thousands of times larger, and would otherwise be all that gets fitted.
LOUDEST_TOKEN = 4.0
FIRST_TOKEN_SHARE = 0.25
SAMPLE_ROWS = 1024


@dataclass
class Inputs:
    """The inputs of the linears that read one tensor."""

    # The largest magnitude of each channel.
    amax: Tensor
    hessian: Tensor | None = None
    tokens: int = 0
    # Evenly spaced tokens, weighted as in the Hessian.
    sample: list[Tensor] = field(default_factory=list)

    def transformed(self, transform: Transform) -> "Inputs":
        """The peaks and Hessian after a linear change of basis."""
        # Under mixed signs, a rotation of the peaks bounds those of the rotated tokens in practice.
        signs = torch.randint(2, self.amax.shape, generator=torch.Generator().manual_seed(0))
        amax = transform(self.amax * (2 * signs.to(self.amax.device) - 1)).abs()
        hessian = None if self.hessian is None else transform(transform(self.hessian).T)
        return replace(self, amax=amax, hessian=hessian)


def token_weights(x: Tensor, feeds_attention: bool = False) -> Tensor:
    """What to multiply each token by before fitting to it, as a column."""
    sizes = torch.linalg.vector_norm(x.float(), dim=-1, keepdim=True)
    weights = (LOUDEST_TOKEN * sizes.median() / sizes).nan_to_num(1.0).clamp(max=1.0)
    if feeds_attention:
        # Every later token attends to the first, so an error in its key or value reaches them all.
        weights[:, 0] *= (FIRST_TOKEN_SHARE * x.shape[1]) ** 0.5
    return weights.view(-1, 1)


class Observer(LayerHook):
    """Gathers all of it in the one pass that also advances the original model."""

    def __init__(
        self, wiring: Wiring, tokens: int, hessians: set[str], whole: set[str], weigh: bool
    ) -> None:
        """`hessians` and `whole` name the linears that need a Hessian, and every input kept."""
        self.leaders = {group[0] for group in wiring.inputs}
        self.attention_input = wiring.attention_input
        self.writers = set(wiring.writers) if whole else set()
        self.stride = max(1, tokens // SAMPLE_ROWS) | 1
        self.hessians, self.whole = wiring.leaders(hessians), wiring.leaders(whole)
        self.weigh = weigh
        # By the first linear of each group that shares an input.
        self.inputs: dict[str, Inputs] = {}
        # For a sequential fit: each batch's inputs, and what it added to the residual stream.
        self.batches: dict[str, list[Tensor]] = {}
        self.written: dict[str, list[Tensor]] = {}

    def linear(self, fused: FusedLinears, x: Tensor, multiply: Transform) -> Tensor:
        name = fused[0].name
        if name in self.leaders:
            self._observe(name, x)
        y = multiply(x)
        if name in self.writers:
            self.written.setdefault(name, []).append(keep(y.clone()))
        return y

    def _observe(self, name: str, x: Tensor) -> None:
        if name in self.whole:
            self.batches.setdefault(name, []).append(keep(x.clone()))
        x = x.float()
        weights = token_weights(x, name == self.attention_input) if self.weigh else 1.0
        x = x.flatten(0, -2)
        amax = x.abs().amax(0)
        seen = self.inputs.setdefault(name, Inputs(amax))
        seen.amax = torch.maximum(seen.amax, amax)
        x = x * weights
        seen.sample.append(x[-seen.tokens % self.stride :: self.stride].clone())
        seen.tokens += len(x)
        if name in self.hessians:
            if seen.hessian is None:
                seen.hessian = x.new_zeros(x.shape[1], x.shape[1])
            accumulate_hessian(seen.hessian, x)

    def finish(self) -> None:
        for seen in self.inputs.values():
            seen.hessian = None if seen.hessian is None else symmetric(seen.hessian)


class CacheRanges(LayerHook):
    """The largest key and value that attention is given."""

    def __init__(self) -> None:
        self.amax: Tensor | None = None

    def attention(self, keys: Tensor, values: Tensor, attend: Callable[[], Tensor]) -> Tensor:
        amax = torch.stack([keys.abs().amax(), values.abs().amax()]).float()
        self.amax = amax if self.amax is None else torch.maximum(self.amax, amax)
        return attend()
