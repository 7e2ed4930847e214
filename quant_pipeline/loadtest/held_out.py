"""Run the held-out data through every model that the load test compares, in a single pass."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from quant_pipeline.calibration.codes import Codes, InputsOf, LayerCodes, format_inputs
from quant_pipeline.calibration.variants import NEAREST, ORIGINAL, variants
from quant_pipeline.data.dataset import load_tokens
from quant_pipeline.devices.copies import to_host
from quant_pipeline.engines.contract import scheme_in, with_other_inputs
from quant_pipeline.formats import Format
from quant_pipeline.formats.scheme import Quantizer
from quant_pipeline.runtime.driver import each_layer, gather_hidden
from quant_pipeline.runtime.images import load_images
from quant_pipeline.runtime.layer import Batch, HiddenStates
from quant_pipeline.runtime.ranks import ranks
from quant_pipeline.runtime.routing import Choices, changed_share
from quant_pipeline.runtime.rtn import rtn_head
from quant_pipeline.runtime.streaming import StreamedModel

FILE = "original.safetensors"
# The names of the calibrated model, with and without activation quantization. A layout that
# quantizes activations differently is a further model, named after the layout.
PLANNED, UNROUNDED = "planned", "unrounded"
TRACED_TOKENS = UNROUNDED_TOKENS = 256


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
    given, the original is not run again.
    """
    model = StreamedModel(source, device, images=load_images(source, dataset))
    calibrated, tokens = Codes(codes, device=device), load_tokens(dataset, "held_out")
    opening = (model.images.text_only(tokens) if model.images else tokens)[:1, :UNROUNDED_TOKENS]
    other_layouts = [
        name for name in sorted({*layouts}) if with_other_inputs(name, calibrated.plan.values())
    ]
    activation_quantizers = {
        name: _inputs_of(name) for name in (PLANNED, UNROUNDED, *other_layouts * (not rehearsal))
    }
    names = [*activation_quantizers, *[ORIGINAL] * (not original), *[NEAREST] * (not rehearsal)]
    states = dict.fromkeys(names, model.embed(tokens[ranks().share(len(tokens))]))
    states[UNROUNDED] = model.embed(opening[ranks().share(1)])

    traces: dict[str, list[Tensor]] = {ORIGINAL: [], PLANNED: []}
    routers = {name: Choices() for name in traces}
    for layer in each_layer(model, "Scoring"):
        layer_codes, peaks = (
            calibrated.layer(layer.index, head=False),
            calibrated.facts(layer.index),
        )
        for name, variant in variants(
            layer,
            layer_codes,
            peaks.get("input_peak", {}),
            calibrated.spec.rotate,
            names,
            activation_quantizers,
        ):
            states[name] = variant.run(states[name], routers.get(name))
            if name in traces and ranks().is_first:
                traces[name].append(_traced_tokens(states[name]))
        for router in routers.values():
            router.end_layer()

    last = {name: gather_hidden(state) for name, state in states.items()}
    stored = load_file(original / FILE) if original else {}
    traces = ranks().gather(traces)[0]
    trace = stored["trace"] if stored else torch.stack(traces[ORIGINAL])
    last |= {ORIGINAL: stored["last"]} if stored else {}
    # Normalize each token's error, or the huge activations of a few attention sinks would dominate.
    gaps = (torch.stack(traces[PLANNED]) - trace.float()).norm(dim=-1)
    errors = (gaps / trace.float().norm(dim=-1).clamp(min=1e-12)).flatten(1).mean(1)
    choices = stored["choices"] if stored else routers[ORIGINAL].all()
    changed = changed_share(choices, routers[PLANNED].all())
    return HeldOut(tokens, opening, last, trace, errors.tolist(), choices, changed)


def _inputs_of(name: str) -> InputsOf:
    """Return the function that gives each format's activation quantizer in the named model."""
    return {PLANNED: format_inputs, UNROUNDED: lambda _: None}.get(name, partial(_inputs_in, name))


def _inputs_in(layout: str, format: Format) -> Quantizer | None:
    return scheme_in(layout, format).inputs


def _traced_tokens(states: HiddenStates) -> Tensor:
    """Return evenly spaced tokens of the first sequence, which no batch size affects."""
    first = states.batches[0].hidden[0]
    return to_host(first[:: max(1, len(first) // TRACED_TOKENS)].clone())
