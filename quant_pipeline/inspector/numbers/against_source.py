"""Whether each layer of anyone's checkpoint is still the source's.

Good quantizers rescale, permute and rotate weights in ways that cancel out, so weights that
differ prove nothing. What a layer computes is compared instead, on the source's own inputs, with
nearest rounding as the yardstick.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from quant_pipeline.inspector.guard import guarded
from quant_pipeline.inspector.numbers import limits
from quant_pipeline.inspector.numbers.changes import Change, layer_changes, lone_changes, misplaced
from quant_pipeline.inspector.numbers.gains import without_scatter
from quant_pipeline.inspector.numbers.layer_outputs import LayerOutputs
from quant_pipeline.inspector.numbers.simulation import head_rounded_like, rounded_like, token_error
from quant_pipeline.inspector.stored import StoredCheckpoint
from quant_pipeline.runtime.driver import each_layer
from quant_pipeline.runtime.layer import Head, Layer
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding


class Comparison:
    """`findings` are in the order of the layers, so the first names where things go wrong."""

    def __init__(
        self,
        checkpoint: StoredCheckpoint,
        model: StreamedModel,
        original: StreamedModel,
        tokens: Tensor,
    ) -> None:
        self._checkpoint, self._model, self._original = checkpoint, model, original
        # The largest error that nearest rounding has made in a layer's update.
        self._coarsest = 0.0
        (self._embedded,) = original.embed(tokens.view(1, -1))
        self._batch = replace(self._embedded, hidden=self._embedded.hidden.float())
        self.findings: list[Finding] = []
        for layer in each_layer(original, "Comparing layers"):
            after = model.layer(layer.index).in_float32()
            self.findings += guarded(self._compare_layer, layer.in_float32(), after)

    def ends(self, changed: list[str]) -> Iterator[Finding]:
        """The embeddings; then the final norm and the head, on the source's last states."""
        tokens, usual = self._embedded.tokens, limits.INHERITED * self._coarsest
        cause = f"The source has other values in {' and '.join(changed)}."
        (embedded,) = self._model.embed(tokens)
        if fault := _fault(self._embedded.hidden.float(), embedded.hidden.float(), usual):
            yield rules.PACKED_VALUES.error("embeddings", f"{fault} {cause}")

        def logits(model: StreamedModel, head: Head | None = None) -> Tensor:
            raw = model.logits(tokens, self._batch.hidden.to(model.inventory.dtype), head).float()
            return raw - raw.mean(-1, keepdim=True)

        expected = logits(self._original)
        if head := head_rounded_like(self._checkpoint, self._original):
            usual = max(usual, token_error(expected, logits(self._original, head)))
        if fault := _fault(expected, logits(self._model), usual):
            yield rules.ANSWERS_AGREE.error("logits", f"{fault} {cause}", "Quantize again.")

    def _compare_layer(self, before: Layer, after: Layer) -> list[Finding]:
        checkpoint, batch, changes = self._checkpoint, self._batch, layer_changes(before, after)
        untouched = {name for name, change in changes.items() if change.distance <= limits.CAST}
        expected = LayerOutputs(before, batch, untouched)
        self._batch = replace(batch, hidden=expected.hidden, carried=expected.carried)

        def outputs(layer: Layer) -> LayerOutputs:
            return LayerOutputs(layer, batch, untouched, expected)

        nearest = outputs(before.with_overlay(rounded_like(checkpoint, before, activations=False)))
        usual = {
            part: token_error(want, nearest.outputs[part])
            for part, want in expected.outputs.items()
        }
        self._coarsest = max(self._coarsest, usual[before.name])
        if found := [*misplaced(before, after, changes)] or [*lone_changes(checkpoint, changes)]:
            return found
        got, rescaled = outputs(after), outputs(without_scatter(checkpoint, before, after))
        for part, output in expected.outputs.items():
            # A wide layer in a mix may be fitted to cancel the error of the narrow ones before it.
            inherited = 0 if f"{part}.weight" in untouched else limits.INHERITED * self._coarsest
            allowed = max(usual[part], inherited)
            if fault := _fault(output, got.outputs[part], allowed, rescaled.outputs[part]):
                return [_blame(checkpoint, changes, part, fault)]
        return [*_rerouting(got, nearest, changes)]


def _rerouting(
    got: LayerOutputs, nearest: LayerOutputs, changes: dict[str, Change]
) -> Iterator[Finding]:
    """Every run is given the source's router scores, so rounded weights don't show here."""
    for experts in got.routes:
        share, usual = got.rerouted(experts), nearest.rerouted(experts)
        if share > limits.OUTPUT_FACTOR * max(usual, limits.CAST):
            moved = (name for name, change in changes.items() if change.distance > 0)
            causes = [name for name in moved if re.search(r"\.(gate|router)\.|e_score", name)]
            yield rules.FUNCTION_KEPT.error(
                next((name for name in causes if "bias" in name), experts),
                f"From the same router scores, {share:.0%} of tokens go to other experts than in "
                f"the source; rounding explains {usual:.0%}.",
                "Copy the router's biases from the source, in the source's dtype.",
            )


def _fault(expected: Tensor, got: Tensor, usual: float, *rescaled: Tensor) -> str | None:
    """What is wrong with an output that rounding should move by `usual`.

    `rescaled` is what the checkpoint's scales alone make of `expected`.
    """
    usual, error = max(usual, limits.CAST), token_error(expected, got)
    # The weights' gains explain nothing after a rotation, but one gain for the output still can.
    resized = expected * ((got * expected).sum(-1) / expected.square().sum(-1)).nanmedian()
    scatter = min(token_error(expected, expected + got - one) for one in (resized, *rescaled))
    # Independent errors add in squares.
    scaling = math.sqrt(max(error**2 - scatter**2, 0))
    if scaling > usual and scaling**2 > limits.SCALING_SHARE * error**2:
        return f"Wrong scales move the output by {scaling:.0%}; rounding explains {usual:.0%}."
    if error > limits.OUTPUT_FACTOR * usual:
        return f"The output is {error:.0%} off the source's; rounding explains {usual:.0%}."
    return None


def _blame(
    checkpoint: StoredCheckpoint, changes: dict[str, Change], part: str, fault: str
) -> Finding:
    refolded = [
        name
        for name, change in changes.items()
        if change.distance > limits.CAST and name.removesuffix(".weight") not in checkpoint.known
    ]
    module = part.removesuffix(" scores")
    if refolded:
        # From the files alone, a wrong scale looks the same as a fold that is not undone.
        folds = " or ".join(refolded[:3])
        cause = f"What was folded into {folds} is not undone, or {module} has wrong values."
        return rules.FUNCTION_KEPT.error(part, f"{fault} {cause}")
    worst = max(changes, key=lambda name: (name.startswith(f"{module}."), changes[name].distance))
    return rules.PACKED_VALUES.error(part, f"{fault} {worst} has moved the furthest.")
