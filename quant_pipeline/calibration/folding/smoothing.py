"""Choosing the fold for a link, from a sample of its activations and its readers' weights."""

from dataclasses import replace

import torch
from torch import Tensor

from quant_pipeline.calibration.folding.folds import Fold, Link
from quant_pipeline.calibration.methods import Method
from quant_pipeline.formats.rounding import fake_quantize
from quant_pipeline.formats.scheme import Scheme

# No channel is scaled by more than this either way, which keeps float16 sources in range.
WIDEST_SCALE = 32.0
AWQ_EXPONENTS = [step / 10 for step in range(10)]
BALANCE_STEPS = 8
OCTAVE_SHIFTS = [2 ** (step / 8) for step in range(-4, 4)]


def choose_fold(link: Link, x: Tensor, weight: Tensor, scheme: Scheme, method: Method) -> Fold:
    fold = Fold(link, x.new_ones(link.width))
    if method.smoothing == "awq":
        fold = _awq(fold, x, weight, scheme)
    if method.smoothing == "balance":
        fold = _balance(fold, x, weight, scheme)
    if method.align_octaves and scheme.weights.scale_type == "e8m0":
        fold = _align_octaves(fold, x, weight, scheme)
    return fold


def _awq(fold: Fold, x: Tensor, weight: Tensor, scheme: Scheme) -> Fold:
    """AWQ (Lin et al., 2023): scale by the power of activation size that rounds best."""
    size, energy = _per_channel(x.abs().mean(0), fold.link), x.square().mean(0)
    scales = torch.stack([_bounded(size**exponent) for exponent in AWQ_EXPONENTS])
    losses = []
    for scale in scales:
        stretch = replace(fold, scale=scale).weights(torch.ones_like(energy))
        error = fake_quantize(weight * stretch, scheme.weights) / stretch - weight
        losses.append(error.square().sum(0) @ energy)
    return replace(fold, scale=scales[torch.stack(losses).argmin()])


def _balance(fold: Fold, x: Tensor, weight: Tensor, scheme: Scheme) -> Fold:
    """Minimize the expected rounding noise of weights and activations, channel by channel.

    It starts from SmoothQuant's scales (Xiao et al., 2023), with energies in place of ranges.
    A block's noise grows with its peak, and reaches the output through the other operand's energy.
    Raising a channel's scale raises some of those terms and lowers the others, so each step moves
    it toward where the two are equal.
    """
    link = fold.link
    start = _per_channel(x.square().mean(0), link) / _per_channel(weight.square().mean(0), link)
    fold = replace(fold, scale=_bounded(start**0.25))
    block = scheme.weights.block[1]
    if block is None or scheme.weights.element.bits == 8:
        return fold
    for _ in range(BALANCE_STEPS):
        inputs, weights = fold.activations(x).square(), fold.weights(weight).square()
        rising, falling = _noise(weights, inputs, block)
        if scheme.inputs:
            more_falling, more_rising = _noise(inputs, weights, scheme.inputs.block[1] or block)
            rising, falling = rising + more_rising, falling + more_falling
        ratio = _per_channel(falling, link) / _per_channel(rising, link)
        fold = replace(fold, scale=_bounded(fold.scale * ratio**0.125))
    return fold


def _align_octaves(fold: Fold, x: Tensor, weight: Tensor, scheme: Scheme) -> Fold:
    """Shift each block within an octave, to where scales that are powers of two waste least."""
    x, weight, block = fold.activations(x), fold.weights(weight), scheme.weights.block[1]
    if not block or fold.link.head % block or not scheme.inputs:
        return fold
    of_inputs, of_weights, losses = x.square().sum(0), weight.square().sum(0), []
    for shift in OCTAVE_SHIFTS:
        inputs = (fake_quantize(x / shift, scheme.inputs) * shift - x).square().sum(0)
        weights = (fake_quantize(weight * shift, scheme.weights) / shift - weight).square().sum(0)
        # Compensation absorbs about half of the weights' error.
        loss = _per_channel(inputs * of_weights + weights * of_inputs / 2, fold.link)
        losses.append(loss.view(-1, block).sum(1))
    shifts = x.new_tensor(OCTAVE_SHIFTS)[torch.stack(losses).argmin(0)]
    return replace(fold, scale=fold.scale * shifts.repeat_interleave(block))


def _noise(rounded: Tensor, other: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """Each channel's share of the noise from rounding: by setting peaks, and by carrying noise.

    Both operands come squared. A 4-norm stands in for the peak, to be smooth.
    """
    fourth = rounded.square().unflatten(-1, (-1, block))
    peaks = fourth.sum(-1, keepdim=True).sqrt().clamp(min=1e-30)
    energy = other.sum(0).view(-1, block)
    setting = (fourth / peaks).sum(0) * energy.sum(-1, keepdim=True)
    return setting.flatten(), (peaks.sum(0) * energy).flatten()


def _per_channel(values: Tensor, link: Link) -> Tensor:
    """Average over the times that readers see each channel. The result is never zero."""
    mean = values.view(link.width // link.head, -1, link.head).mean(1).flatten()
    return mean + 1e-4 * mean.median() + 1e-30


def _bounded(scale: Tensor) -> Tensor:
    return (scale / scale.median()).clamp(1 / WIDEST_SCALE, WIDEST_SCALE)
