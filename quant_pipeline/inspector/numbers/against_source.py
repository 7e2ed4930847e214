"""Check that each layer of a checkpoint still computes what the source's layer does.

Good quantizers rescale, permute and rotate weights in ways that cancel out, so different weights
prove nothing. Instead, both layers run on the source's activations, and the difference between
their outputs is compared with the error of RTN (round-to-nearest) in the same format.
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
    """Compares the decoder layers in order, so the first of `findings` names the first bad one."""

    def __init__(
        self,
        checkpoint: StoredCheckpoint,
        model: StreamedModel,
        original: StreamedModel,
        tokens: Tensor,
    ) -> None:
        self._checkpoint, self._model, self._original = checkpoint, model, original
        # The largest RTN error so far in what a decoder layer adds to the residual stream.
        self._worst_rtn_error = 0.0
        (self._embedded,) = original.embed(tokens.view(1, -1))
        self._batch = replace(self._embedded, hidden=self._embedded.hidden.float())
        self.findings: list[Finding] = []
        for layer in each_layer(original, "Comparing layers"):
            with model.layer(layer.index) as after:
                self.findings += guarded(
                    self._compare_layer, layer.in_float32(), after.in_float32()
                )

    def ends(self, changed: list[str]) -> Iterator[Finding]:
        """Compare the embeddings, and then the logits from the source's last hidden states."""
        tokens, rtn_error = self._embedded.tokens, limits.INHERITED * self._worst_rtn_error
        cause = f"The source has other values in {' and '.join(changed)}."
        (embedded,) = self._model.embed(tokens)
        if fault := _fault(self._embedded.hidden.float(), embedded.hidden.float(), rtn_error):
            yield rules.PACKED_VALUES.error("embeddings", f"{fault} {cause}")

        def logits(model: StreamedModel, head: Head | None = None) -> Tensor:
            raw = model.logits(tokens, self._batch.hidden.to(model.inventory.dtype), head).float()
            return raw - raw.mean(-1, keepdim=True)

        expected = logits(self._original)
        if head := head_rounded_like(self._checkpoint, self._original):
            rtn_error = max(rtn_error, token_error(expected, logits(self._original, head)))
        if fault := _fault(expected, logits(self._model), rtn_error):
            yield rules.ANSWERS_AGREE.error("logits", f"{fault} {cause}", "Quantize again.")

    def _compare_layer(self, before: Layer, after: Layer) -> list[Finding]:
        checkpoint, batch, changes = self._checkpoint, self._batch, layer_changes(before, after)
        untouched = {name for name, change in changes.items() if change.distance <= limits.CAST}
        expected = LayerOutputs(before, batch, untouched)
        self._batch = replace(batch, hidden=expected.hidden, carried=expected.carried)

        def outputs(layer: Layer) -> LayerOutputs:
            return LayerOutputs(layer, batch, untouched, expected)

        rtn = outputs(before.with_overlay(rounded_like(checkpoint, before, activations=False)))
        rtn_errors = {
            part: token_error(reference, rtn.outputs[part])
            for part, reference in expected.outputs.items()
        }
        self._worst_rtn_error = max(self._worst_rtn_error, rtn_errors[before.name])
        if found := [*misplaced(before, after, changes)] or [*lone_changes(checkpoint, changes)]:
            return found
        actual, rescaled = outputs(after), outputs(without_scatter(checkpoint, before, after))
        for part, output in expected.outputs.items():
            # In a mix, a higher-precision layer may be fitted to cancel the error of the
            # lower-precision layers before it, so it can differ from the source by about as much as
            # they do.
            inherited = (
                0 if f"{part}.weight" in untouched else limits.INHERITED * self._worst_rtn_error
            )
            allowed = max(rtn_errors[part], inherited)
            if fault := _fault(output, actual.outputs[part], allowed, rescaled.outputs[part]):
                return [_blame(checkpoint, changes, part, fault)]
        return [*_rerouting(actual, rtn, changes)]


def _rerouting(
    actual: LayerOutputs, rtn: LayerOutputs, changes: dict[str, Change]
) -> Iterator[Finding]:
    """Report tokens that go to other experts than in the source, given the same router scores.

    Every run uses the source's router scores, so quantized weights can't cause this. A damaged
    router bias can.
    """
    for experts in actual.routes:
        share, rtn_share = actual.rerouted(experts), rtn.rerouted(experts)
        if share > limits.OUTPUT_FACTOR * max(rtn_share, limits.CAST):
            moved = (name for name, change in changes.items() if change.distance > 0)
            causes = [name for name in moved if re.search(r"\.(gate|router)\.|e_score", name)]
            yield rules.FUNCTION_KEPT.error(
                next((name for name in causes if "bias" in name), experts),
                f"From the same router scores, {share:.0%} of tokens go to other experts than in "
                f"the source. RTN would reroute {rtn_share:.0%}.",
                "Copy the router's biases from the source, in the source's dtype.",
            )


def _fault(expected: Tensor, actual: Tensor, rtn_error: float, *rescaled: Tensor) -> str | None:
    """Describe how `actual` is further from `expected` than RTN explains, or return None.

    `rescaled` holds the outputs that the checkpoint's scales would give without any rounding error.
    """
    rtn_error, error = max(rtn_error, limits.CAST), token_error(expected, actual)
    # Per-weight gains can't be fitted after a rotation, so also try one gain for the whole output.
    resized = expected * ((actual * expected).sum(-1) / expected.square().sum(-1)).nanmedian()
    scatter = min(
        token_error(expected, expected + actual - scaled) for scaled in (resized, *rescaled)
    )
    # Independent errors add in squares.
    scaling = math.sqrt(max(error**2 - scatter**2, 0))
    if scaling > rtn_error and scaling**2 > limits.SCALING_SHARE * error**2:
        return (
            f"Wrong scales move the output by {scaling:.0%}, but RTN explains only {rtn_error:.0%}."
        )
    if error > limits.OUTPUT_FACTOR * rtn_error:
        return (
            f"The output differs from the source's by {error:.0%}, but RTN explains only "
            f"{rtn_error:.0%}."
        )
    return None


def _blame(
    checkpoint: StoredCheckpoint, changes: dict[str, Change], part: str, fault: str
) -> Finding:
    """Build the finding for a wrong output, naming the tensors that most likely caused it."""
    refolded = [
        name
        for name, change in changes.items()
        if change.distance > limits.CAST and name.removesuffix(".weight") not in checkpoint.known
    ]
    module = part.removesuffix(" scores")
    if refolded:
        # From the files alone, a wrong scale looks the same as a fold that is not undone.
        folds = " or ".join(refolded[:3])
        cause = f"Either a scale folded into {folds} is not undone, or {module} has wrong values."
        return rules.FUNCTION_KEPT.error(part, f"{fault} {cause}")
    worst = max(changes, key=lambda name: (name.startswith(f"{module}."), changes[name].distance))
    return rules.PACKED_VALUES.error(part, f"{fault} {worst} differs most from the source.")
