"""Choose a link's smoothing scales from a sample of its activations and its readers' weights."""

from dataclasses import replace

import torch
from torch import Tensor

from quant_pipeline.calibration.folding.folds import Fold, Link
from quant_pipeline.calibration.methods import Method
from quant_pipeline.formats.rounding import fake_quantize
from quant_pipeline.formats.scheme import Scheme

# Scales are clamped to this factor in either direction, which keeps float16 sources in range.
MAX_SCALE = 32.0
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
    """AWQ (Lin et al., 2023): scale by the power of mean |x| that gives the least weight error."""
    size, energy = _per_channel(x.abs().mean(0), fold.link), x.square().mean(0)
    scales = torch.stack([_bounded(size**exponent) for exponent in AWQ_EXPONENTS])
    losses = []
    for scale in scales:
        stretch = replace(fold, scale=scale).weights(torch.ones_like(energy))
        error = fake_quantize(weight * stretch, scheme.weights) / stretch - weight
        losses.append(error.square().sum(0) @ energy)
    return replace(fold, scale=scales[torch.stack(losses).argmin()])


def _balance(fold: Fold, x: Tensor, weight: Tensor, scheme: Scheme) -> Fold:
    """Minimize the expected quantization noise of weights and activations, channel by channel.

    The search starts from SmoothQuant's scales (Xiao et al., 2023), with mean squares in place of
    ranges. A block's noise grows with its amax, and reaches the output in proportion to the other
    operand's energy. Raising a channel's scale increases some of those terms and decreases the
    others, so each step moves the scale toward the point where the two sums are equal.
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
    """Rescale each block by under a factor of 2, so that MX's power-of-two scales lose least."""
    x, weight, block = fold.activations(x), fold.weights(weight), scheme.weights.block[1]
    if not block or fold.link.head % block or not scheme.inputs:
        return fold
    input_energy, weight_energy, losses = x.square().sum(0), weight.square().sum(0), []
    for shift in OCTAVE_SHIFTS:
        input_error = (fake_quantize(x / shift, scheme.inputs) * shift - x).square().sum(0)
        weight_error = (
            (fake_quantize(weight * shift, scheme.weights) / shift - weight).square().sum(0)
        )
        # GPTQ's error compensation absorbs about half of the weight error.
        loss = _per_channel(
            input_error * weight_energy + weight_error * input_energy / 2, fold.link
        )
        losses.append(loss.view(-1, block).sum(1))
    shifts = x.new_tensor(OCTAVE_SHIFTS)[torch.stack(losses).argmin(0)]
    return replace(fold, scale=fold.scale * shifts.repeat_interleave(block))


def _noise(quantized: Tensor, other: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """Attribute the output noise from quantizing one operand to each channel, in two ways.

    The first result is the noise that a channel causes by setting its block's amax. The second is
    the noise that it carries to the output through `other`. Both operands arrive squared, and a
    4-norm is used as a smooth substitute for the amax.
    """
    fourth = quantized.square().unflatten(-1, (-1, block))
    peaks = fourth.sum(-1, keepdim=True).sqrt().clamp(min=1e-30)
    energy = other.sum(0).view(-1, block)
    from_peaks = (fourth / peaks).sum(0) * energy.sum(-1, keepdim=True)
    return from_peaks.flatten(), (peaks.sum(0) * energy).flatten()


def _per_channel(values: Tensor, link: Link) -> Tensor:
    """Average over each channel's repeats in the readers, and add a floor to avoid zeros."""
    mean = values.view(link.width // link.head, -1, link.head).mean(1).flatten()
    return mean + 1e-4 * mean.median() + 1e-30


def _bounded(scale: Tensor) -> Tensor:
    return (scale / scale.median()).clamp(1 / MAX_SCALE, MAX_SCALE)
