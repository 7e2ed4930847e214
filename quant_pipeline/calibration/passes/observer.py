"""Collect the input statistics of a layer's linear layers: amax, sampled tokens and Hessians."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from quant_pipeline.calibration.folding.tracing import Wiring
from quant_pipeline.calibration.solvers.gptq import accumulate_hessian, symmetric_
from quant_pipeline.formats.repeats import shapes_decide_cost
from quant_pipeline.runtime.dispatch import Rows
from quant_pipeline.runtime.experts import Product
from quant_pipeline.runtime.layer import FusedLinears, Layer, LayerHook, Transform
from quant_pipeline.runtime.ranks import ranks

# A token's norm is capped at this multiple of the median norm. Attention sinks are thousands of
# times larger than the median, and would otherwise dominate the fit.
MAX_TOKEN_NORM = 4.0
FIRST_TOKEN_SHARE = 0.25
SAMPLE_ROWS = 1024


@dataclass
class Inputs:
    """Statistics of the input tensor that one group of linear layers shares."""

    # The largest magnitude of each channel.
    amax: Tensor
    tokens: int = 0
    # Evenly spaced tokens, weighted as in the Hessian.
    sample: list[Tensor] = field(default_factory=list)

    def amax_after(self, transform: Transform) -> Tensor:
        """Estimate the amax after a linear change of basis, from the per-channel amax alone."""
        # In practice, rotating the channel maxima with random signs bounds the rotated tokens.
        signs = torch.randint(2, self.amax.shape[-1:], generator=torch.Generator().manual_seed(0))
        return transform(self.amax * (2 * signs.to(self.amax.device) - 1)).abs().max()


@shapes_decide_cost
def token_weights(x: Tensor, feeds_attention: bool = False) -> Tensor:
    """Return each token's weight in the fit, as a column vector that caps outlier tokens."""
    sizes = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    weights = (MAX_TOKEN_NORM * sizes.median() / sizes).nan_to_num(1.0).clamp(max=1.0)
    if feeds_attention:
        # Every later token attends to the first, so an error in its key or value reaches them all.
        weights[:, 0] *= (FIRST_TOKEN_SHARE * x.shape[1]) ** 0.5
    return weights.view(-1, 1)


def row_weights(x: Tensor) -> Tensor:
    """Cap each expert's outliers in [expert, row, channel]. The zero rows are padding."""
    sizes = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    medians = sizes.masked_fill(sizes == 0, torch.nan).nanmedian(1, keepdim=True).values
    return (MAX_TOKEN_NORM * medians / sizes).nan_to_num(1.0).clamp(max=1.0)


def weighted(x: Tensor, weights: Tensor | None) -> Tensor:
    """Flatten `x` to [token, channel] and apply the token weights.

    Half precision becomes bfloat16, which a GPU multiplies and accumulates quickly.
    """
    x = x.flatten(0, -2).to(torch.float32 if x.dtype == torch.float32 else torch.bfloat16)
    return x if weights is None else x * weights.to(x.dtype)


class Observer(LayerHook):
    """Collects input statistics during one pass, under the name of each input group's leader."""

    def __init__(
        self,
        layer: Layer,
        wiring: Wiring,
        leaders: Collection[str],
        hessians: Collection[str],
        tokens: int,
        weigh: bool,
    ) -> None:
        """`hessians` names the leaders that need one. `tokens` is the total on all ranks."""
        self.attention_input, self.weigh = wiring.attention_input, weigh
        self.stride = _sample_stride(tokens)
        zeros = partial(torch.zeros, device=layer.device)
        widths = {linear.name: linear.columns for linear in layer.linears}
        self.inputs = {name: Inputs(zeros(widths[name])) for name in leaders}
        self.hessians = {name: zeros(widths[name], widths[name]) for name in hessians}

    def linear(self, fused: FusedLinears, x: Tensor, multiply: Transform) -> Tensor:
        if fused[0].name in self.inputs:
            self._observe(fused[0].name, x)
        return multiply(x)

    def _observe(self, name: str, x: Tensor) -> None:
        seen = self.inputs[name]
        torch.maximum(seen.amax, x.flatten(0, -2).abs().amax(0), out=seen.amax)
        x = weighted(x, token_weights(x, name == self.attention_input) if self.weigh else None)
        seen.sample.append(x[-seen.tokens % self.stride :: self.stride].clone())
        seen.tokens += len(x)
        if name in self.hessians:
            accumulate_hessian(self.hessians[name], x)

    def finish(self) -> None:
        """Combine the statistics of all ranks."""
        for hessian in self.hessians.values():
            symmetric_(ranks().sum_(hessian))
        for seen in self.inputs.values():
            seen.sample = seen.sample and [torch.cat(seen.sample)]
        by_rank = ranks().gather(self.inputs)
        self.inputs = {name: _joined([part[name] for part in by_rank]) for name in self.inputs}


class ExpertObserver(LayerHook):
    """Collects the input statistics of routed experts. Their Hessians are summed later."""

    def __init__(self, layer: Layer, wiring: Wiring, tokens: int, weigh: bool) -> None:
        self.routed, self.weigh = layer.routed, weigh
        # Only folds are chosen from sampled tokens.
        self.stride = _sample_stride(tokens) if wiring.links else None
        # For each role, as [expert, channel].
        self.amax = {
            fused[0].role: torch.zeros(self.routed.count, fused[0].columns, device=layer.device)
            for fused, *_ in self.routed.products
        }
        self.seen: dict[str, int] = defaultdict(int)
        self.samples: dict[str, list[Tensor]] = defaultdict(list)
        self.tables = (self.samples,)

    def group(self, product: Product, rows: Rows, x: Tensor) -> Tensor:
        amax, experts = self.amax[product.fused[0][0].role], rows.group.indices
        amax[experts] = torch.maximum(amax[experts], x.abs().amax(1))
        if stride := self.stride:
            counts = dict(zip((fused[0].name for fused in product.fused), rows.counts, strict=True))
            numbers = [range(-self.seen[name] % stride, n, stride) for name, n in counts.items()]
            capped = weighted(x, row_weights(x).view(-1, 1) if self.weigh else None).view(x.shape)
            for name, sample in zip(counts, rows.pick(capped, numbers), strict=True):
                self.samples[name].append(sample)
                self.seen[name] += counts[name]
        return product(x)

    def finish(self, tokens: list[int]) -> dict[str, Inputs]:
        """Combine the statistics of all ranks. `tokens` has each expert's total."""
        samples = {name: part[name] for part in ranks().gather(self.samples) for name in part}
        return {
            fused[0].name: Inputs(amax, count, samples.get(fused[0].name, []))
            for products, table in zip(self.routed.products, self.amax.values(), strict=True)
            # Only an expert's owner has seen its tokens, so the other ranks add zeros.
            for fused, amax, count in zip(products, ranks().sum_(table), tokens, strict=False)
        }


def _sample_stride(tokens: int) -> int:
    return max(1, tokens // SAMPLE_ROWS) | 1


def _joined(parts: list[Inputs]) -> Inputs:
    amax = torch.stack([part.amax for part in parts]).amax(0)
    samples = [rows for part in parts for rows in part.sample]
    return Inputs(amax, sum(part.tokens for part in parts), samples)


class CacheRanges(LayerHook):
    """Records the amax of the keys and of the values that enter attention, for KV cache scales."""

    def __init__(self) -> None:
        self.amax: Tensor | None = None

    def attention(self, keys: Tensor, values: Tensor, attend: Callable[[], Tensor]) -> Tensor:
        amax = torch.stack([keys.abs().amax(), values.abs().amax()]).float()
        self.amax = amax if self.amax is None else torch.maximum(self.amax, amax)
        return attend()
