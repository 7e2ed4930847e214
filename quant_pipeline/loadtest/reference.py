"""What an engine is measured against: the original model, and the plan as we simulate it."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from quant_pipeline.calibration.codes import Codes
from quant_pipeline.formats import FORMATS
from quant_pipeline.formats.hadamard import rotate
from quant_pipeline.formats.rounding import round_activations
from quant_pipeline.loadtest.agreement import Agreement
from quant_pipeline.loadtest.original import Original
from quant_pipeline.models.evaluation import Quality, measure_tokens, run_model, summarize
from quant_pipeline.models.layer import Batch, HiddenStates, Overlay
from quant_pipeline.models.streaming import StreamedModel
from quant_pipeline.progress import track

Overlays = Callable[[int], Overlay]


@dataclass(frozen=True)
class Reference:
    """Keeps the last hidden states. Logits exist for one sequence at a time."""

    model: StreamedModel
    tokens: Tensor
    original: HiddenStates
    planned: HiddenStates
    # After each layer: the relative error of the plan's hidden states, as a mean over tokens.
    layer_error: list[float]

    @classmethod
    @torch.no_grad()
    def run(
        cls, model: StreamedModel, plan: Overlays, tokens: Tensor, original: Original | None = None
    ) -> "Reference":
        original = original or Original.run(model, tokens)
        planned, errors = model.embed(tokens), []
        for index in track(range(model.inventory.layer_count), "Scoring"):
            with model.layer(index, plan(index)) as layer:
                planned = layer.run(planned)
            errors.append(original.error_after(index, planned))
        return cls(model, tokens, HiddenStates([Batch(tokens, original.last, [])]), planned, errors)

    def sequences(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each sequence's tokens, and its log probabilities by the original and by the plan."""
        paths = map(self.model.log_probabilities, (self.original, self.planned))
        return zip(self.tokens, *paths, strict=True)


@dataclass(frozen=True)
class Scores:
    """Qualities against the original. Each is None if that model was not scored."""

    planned: Quality
    nearest: Quality | None
    engine: Quality | None
    agreement: Agreement | None


@torch.no_grad()
def score(
    reference: Reference,
    nearest: HiddenStates | None = None,
    engine_logits: Callable[[Tensor], Tensor] | None = None,
) -> Scores:
    """Make every comparison in one pass, since the output head is the costly part."""
    columns: dict[str, list[Tensor]] = defaultdict(list)
    nearest_sequences = reference.model.log_probabilities(nearest) if nearest else None
    for tokens, original, planned in reference.sequences():
        columns["planned"].append(measure_tokens(original, planned, tokens))
        if nearest_sequences:
            columns["nearest"].append(measure_tokens(original, next(nearest_sequences), tokens))
        if engine_logits:
            served = engine_logits(tokens).to(original.device).float().log_softmax(-1)
            columns["engine"].append(measure_tokens(original, served, tokens))
            columns["distance"].append(measure_tokens(planned, served, tokens))
    qualities = {name: summarize(measured) for name, measured in columns.items()}
    agreement = None
    if engine_logits:
        kls = (torch.cat(columns[name], dim=1)[0] for name in ("planned", "engine", "distance"))
        agreement = Agreement.from_tokens("kl", *kls)
    return Scores(
        qualities["planned"], qualities.get("nearest"), qualities.get("engine"), agreement
    )


@torch.no_grad()
def weights_distance(model: StreamedModel, codes: Codes, tokens: Tensor, logits: Tensor) -> float:
    """Median KL from the plan to an engine's logits, neither rounding its activations.

    Without that rounding nothing is chaotic, so a single misread layer shows. The median
    ignores the few tokens at which a last-bit difference picks another expert.
    """
    states = run_model(model, tokens[None], partial(weight_only, codes))
    planned = next(model.log_probabilities(states))
    served = logits.to(planned.device).float().log_softmax(-1)
    return measure_tokens(planned, served, tokens)[0].median().item()


def weight_only(codes: Codes, index: int) -> Overlay:
    overlay = codes.overlay(index)
    rotation = partial(rotate, size=codes.recipe.rotate)
    return Overlay(overlay.tensors, dict.fromkeys(overlay.inputs, rotation))


def with_fp8_activations(codes: Codes, index: int) -> Overlay:
    """ModelOpt's mxfp4 is W4A8: TensorRT-LLM scales each input by its peak, and rounds to FP8."""
    fp8 = FORMATS["fp8"]

    def to_fp8(x: Tensor) -> Tensor:
        peak = x.abs().amax().float().clamp(min=1e-12)
        return round_activations(x, fp8, peak / fp8.element.highest)

    overlay = codes.overlay(index)
    changed = {name: to_fp8 for name in overlay.inputs if codes.plan[name] == "mxfp4"}
    return replace(overlay, inputs=overlay.inputs | changed)
