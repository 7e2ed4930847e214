"""The one pass over the held-out text, which carries every model that the load test compares."""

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
# A layout that rounds inputs otherwise than the plan goes by its own name.
PLANNED, UNROUNDED = "planned", "unrounded"
TRACED_TOKENS = UNROUNDED_TOKENS = 256


@dataclass(frozen=True)
class HeldOut:
    tokens: Tensor
    # The start of the first sequence, without images, for the plan with its inputs unrounded.
    opening: Tensor
    # By model: [sequence, token, hidden], after the last layer.
    last: dict[str, Tensor]
    # [layer, token, hidden]: a few of the original's tokens after every layer.
    trace: Tensor
    # The plan's relative error on those.
    layer_error: list[float]
    # [layer with a router, token, choice]: the original's experts.
    choices: Tensor
    # The share of those that the plan didn't choose.
    routing_changed: float | None

    def states(self, name: str, model: StreamedModel, codes: Codes) -> HiddenStates:
        """One model's last hidden states, with its output head if that is quantized."""
        batches = [Batch(self.opening if name == UNROUNDED else self.tokens, self.last[name], [])]
        if not (own := codes.head()):
            return HiddenStates(batches)
        if name == NEAREST:
            weight = model.weight(model.inventory.head)
            return HiddenStates(batches, rtn_head(weight, own.format, own.input_scale))
        overlay = LayerCodes({}, head=own).overlay(None, model.device, _inputs_of(name))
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
    """`original` holds what `save_original` wrote, if a run with the same text came before."""
    model = StreamedModel(source, device, images=load_images(source, dataset))
    fitted, tokens = Codes(codes, device=device), load_tokens(dataset, "held_out")
    opening = (model.images.text_only(tokens) if model.images else tokens)[:1, :UNROUNDED_TOKENS]
    others = [one for one in sorted({*layouts}) if with_other_inputs(one, fitted.plan.values())]
    plans = {name: _inputs_of(name) for name in (PLANNED, UNROUNDED, *others * (not rehearsal))}
    names = [*plans, *[ORIGINAL] * (not original), *[NEAREST] * (not rehearsal)]
    states = dict.fromkeys(names, model.embed(tokens[ranks().share(len(tokens))]))
    states[UNROUNDED] = model.embed(opening[ranks().share(1)])

    traces: dict[str, list[Tensor]] = {ORIGINAL: [], PLANNED: []}
    routers = {name: Choices() for name in traces}
    for layer in each_layer(model, "Scoring"):
        own, peaks = fitted.layer(layer.index, head=False), fitted.facts(layer.index)
        for name, variant in variants(
            layer, own, peaks.get("input_peak", {}), fitted.spec.rotate, names, plans
        ):
            states[name] = variant.run(states[name], routers.get(name))
            if name in traces and ranks().is_first:
                traces[name].append(_traced_tokens(states[name]))
        for router in routers.values():
            router.end_layer()

    last = {name: gather_hidden(one) for name, one in states.items()}
    stored = load_file(original / FILE) if original else {}
    traces = ranks().gather(traces)[0]
    trace = stored["trace"] if stored else torch.stack(traces[ORIGINAL])
    last |= {ORIGINAL: stored["last"]} if stored else {}
    # Token by token, or else the huge activations of a few attention sinks would decide it.
    gaps = (torch.stack(traces[PLANNED]) - trace.float()).norm(dim=-1)
    errors = (gaps / trace.float().norm(dim=-1).clamp(min=1e-12)).flatten(1).mean(1)
    choices = stored["choices"] if stored else routers[ORIGINAL].all()
    changed = changed_share(choices, routers[PLANNED].all())
    return HeldOut(tokens, opening, last, trace, errors.tolist(), choices, changed)


def _inputs_of(name: str) -> InputsOf:
    return {PLANNED: format_inputs, UNROUNDED: lambda _: None}.get(name, partial(_inputs_in, name))


def _inputs_in(layout: str, format: Format) -> Quantizer | None:
    return scheme_in(layout, format).inputs


def _traced_tokens(states: HiddenStates) -> Tensor:
    """Evenly spaced in the first sequence, which no batch size moves."""
    first = states.batches[0].hidden[0]
    return to_host(first[:: max(1, len(first) // TRACED_TOKENS)].clone())
