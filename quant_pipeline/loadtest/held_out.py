"""Run the held-out data through every model that the load test compares, in a single pass."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from quant_pipeline.calibration.baselines import NEAREST, ORIGINAL, Baselines, TracedRun
from quant_pipeline.calibration.codes import Codes, InputsOf, LayerCodes, format_inputs
from quant_pipeline.data.dataset import load_tokens
from quant_pipeline.engines.contract import scheme_in, with_other_inputs
from quant_pipeline.formats import Format
from quant_pipeline.formats.scheme import Quantizer
from quant_pipeline.runtime.driver import each_layer, gather_hidden
from quant_pipeline.runtime.images import load_images
from quant_pipeline.runtime.layer import Batch, HiddenStates, Layer, Overlay
from quant_pipeline.runtime.ranks import ranks
from quant_pipeline.runtime.routing import changed_share
from quant_pipeline.runtime.rtn import rtn_head
from quant_pipeline.runtime.streaming import StreamedModel

FILE = "original.safetensors"
# The names of the calibrated model, with and without activation quantization. A layout that
# quantizes activations differently is a further model, named after the layout.
PLANNED, UNROUNDED = "planned", "unrounded"
UNROUNDED_TOKENS = 256


@dataclass(frozen=True)
class HeldOut:
    """The hidden states that the pass over the held-out data produced."""

    tokens: Tensor
    # The start of the first sequence without images, on which the UNROUNDED model is run.
    opening: Tensor
    # Each model's hidden states after the last layer: [sequence, token, hidden].
    last: dict[str, Tensor]
    # The original's hidden states after every layer, for a few tokens: [layer, token, hidden].
    trace: Tensor
    # The calibrated model's relative error on those tokens, after each layer.
    layer_error: list[float]
    # The experts that the original's routers chose: [layer with a router, token, choice].
    choices: Tensor
    # The share of those choices that differ in the calibrated model.
    routing_changed: float | None

    def states(self, name: str, model: StreamedModel, codes: Codes) -> HiddenStates:
        """Return one model's last hidden states, with its output head if that is quantized."""
        batches = [Batch(self.opening if name == UNROUNDED else self.tokens, self.last[name], [])]
        if not (head := codes.head()):
            return HiddenStates(batches)
        if name == NEAREST:
            weight = model.weight(model.inventory.head)
            return HiddenStates(batches, rtn_head(weight, head.format, head.input_scale))
        overlay = LayerCodes({}, head=head).overlay(None, model.device, _inputs_of(name))
        return HiddenStates(batches, overlay.head)

    def save_original(self, folder: Path) -> None:
        tensors = {"last": self.last[ORIGINAL], "trace": self.trace, "choices": self.choices}
        save_file(tensors, folder / FILE)


@torch.no_grad()
def run_held_out(
    source: Path,
    dataset: Path,
    codes: Path,
    layouts: Collection[str],
    original: Path | None,
    device: str,
    rehearsal: bool = False,
) -> HeldOut:
    """Run the original, RTN and the calibrated model on the held-out data, layer by layer.

    `original` is a folder that `save_original` wrote in an earlier run on the same data. If it is
    given, the original is not run again. If calibration ran both baselines, the source's weights
    aren't read at all.
    """
    model = StreamedModel(source, device, images=load_images(source, dataset))
    calibrated, tokens = Codes(codes, device=device), load_tokens(dataset, "held_out")
    opening = (model.images.text_only(tokens) if model.images else tokens)[:1, :UNROUNDED_TOKENS]
    other_layouts = [
        name for name in sorted({*layouts}) if with_other_inputs(name, calibrated.plan.values())
    ]
    stored = calibrated.baselines() or (load_file(original / FILE) if original else {})
    lacking = [ORIGINAL] * (not stored) + [NEAREST] * (not rehearsal and NEAREST not in stored)
    start = model.embed(tokens[ranks().share(len(tokens))])
    baselines = Baselines(start, calibrated.spec.schemes(calibrated.plan), lacking)
    planned, others = TracedRun(start), dict.fromkeys([] if rehearsal else other_layouts, start)
    others[UNROUNDED] = model.embed(opening[ranks().share(1)])
    del start
    layer_codes = lru_cache(1)(partial(calibrated.layer, head=False))

    def overlay(index: int, name: str = PLANNED) -> Overlay:
        return layer_codes(index).overlay(calibrated.spec.rotate, model.device, _inputs_of(name))

    def as_model(fitted: Layer, name: str) -> Layer:
        return fitted.with_overlay(replace(overlay(fitted.index, name), tensors={}))

    for layer in each_layer(model, "Scoring", None if lacking else overlay):
        if lacking:
            peaks = calibrated.facts(layer.index).get("input_peak", {})
            baselines.advance(layer, peaks, layer_codes(layer.index).cache_scales)
        with (
            layer.with_overlay(overlay(layer.index), in_place=True) if lacking else layer as fitted
        ):
            planned.advance(fitted)
            for name in others:
                with as_model(fitted, name) as variant:
                    others[name] = variant.run(others[name])

    stored, ours = stored | baselines.results(), planned.results()
    last = {name: gather_hidden(states) for name, states in others.items()}
    last |= {ORIGINAL: stored["last"], PLANNED: ours["last"]}
    last |= {NEAREST: stored[NEAREST]} if NEAREST in stored else {}
    trace, choices = stored["trace"], stored["choices"]
    # Normalize each token's error, or the huge activations of a few attention sinks would dominate.
    gaps = (ours["trace"] - trace.float()).norm(dim=-1)
    errors = (gaps / trace.float().norm(dim=-1).clamp(min=1e-12)).flatten(1).mean(1)
    changed = changed_share(choices, ours["choices"])
    return HeldOut(tokens, opening, last, trace, errors.tolist(), choices, changed)


def _inputs_of(name: str) -> InputsOf:
    """Return the function that gives each format's activation quantizer in the named model."""
    return {PLANNED: format_inputs, UNROUNDED: lambda _: None}.get(name, partial(_inputs_in, name))


def _inputs_in(layout: str, format: Format) -> Quantizer | None:
    return scheme_in(layout, format).inputs
