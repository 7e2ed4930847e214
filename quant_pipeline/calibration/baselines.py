"""Run the held-out data through the two models that need the source: the original, and RTN.

Calibration does this while each layer is in memory, which spares the load test a pass over the
source. The load test does it only if calibration ran no model, or could not know the final plan.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from quant_pipeline.devices.copies import to_host
from quant_pipeline.formats import Format
from quant_pipeline.formats.rounding import static_input_scale
from quant_pipeline.runtime.driver import gather_hidden
from quant_pipeline.runtime.layer import HiddenStates, Layer, Overlay
from quant_pipeline.runtime.ranks import ranks
from quant_pipeline.runtime.routing import Choices
from quant_pipeline.runtime.rtn import rtn_overlay

ORIGINAL, NEAREST = "original", "nearest"
TRACED_TOKENS = 256


class TracedRun:
    """Advances one model's hidden states, and records some tokens and the routers' choices."""

    def __init__(self, states: HiddenStates) -> None:
        self.states, self._router, self._trace = states, Choices(), list[Tensor]()

    def advance(self, layer: Layer) -> None:
        self.states = layer.run(self.states, self._router)
        self._router.end_layer()
        if ranks().is_first:
            # These are evenly spaced tokens of the first sequence, which no batch size affects.
            first = self.states.batches[0].hidden[0]
            self._trace.append(to_host(first[:: max(1, len(first) // TRACED_TOKENS)].clone()))

    def results(self) -> dict[str, Tensor]:
        """Return all ranks' results. The keys are those of stored files, so they can't change."""
        return {
            "last": gather_hidden(self.states),
            "trace": torch.stack(ranks().gather(self._trace)[0]),
            "choices": self._router.all(),
        }


class Baselines:
    def __init__(
        self,
        start: HiddenStates,
        formats: Mapping[str, Format],
        names: Collection[str] = (ORIGINAL, NEAREST),
    ) -> None:
        """Run the named models from this rank's `start`. RTN quantizes to the `formats`."""
        self._formats = formats
        self._original = TracedRun(start) if ORIGINAL in names else None
        self._nearest = start if NEAREST in names else None

    def advance(
        self,
        layer: Layer,
        input_peaks: Mapping[str, float],
        cache_scales: dict[str, tuple[Tensor, Tensor]],
    ) -> None:
        """Run a layer of the source. RTN takes its static scales from calibration's ranges."""
        if self._original:
            self._original.advance(layer)
        if self._nearest:
            overlay = replace(
                rtn_baseline(layer, self._formats, input_peaks), cache_scales=cache_scales
            )
            with layer.with_overlay(overlay) as rounded:
                self._nearest = rounded.run(self._nearest)

    def results(self) -> dict[str, Tensor]:
        """Return the original's results, and RTN's last hidden states as NEAREST."""
        nearest = {NEAREST: gather_hidden(self._nearest)} if self._nearest else {}
        return nearest | (self._original.results() if self._original else {})


def rtn_baseline(
    layer: Layer, formats: Mapping[str, Format], input_peaks: Mapping[str, float]
) -> Overlay:
    """Return the RTN baseline that calibration is compared with."""
    linears = [linear for linear in layer.linears if linear.name in formats]
    # Engines keep one input scale for all of a layer's experts.
    amax: dict[str, float] = defaultdict(float)
    for linear in linears:
        amax[linear.role] = max(amax[linear.role], input_peaks.get(linear.name, 0))
    kinds = {linear.name: (linear.role, formats[linear.name]) for linear in linears}
    scales = {
        (role, format): static_input_scale(torch.tensor(amax[role]), format.calibrated_inputs)
        for role, format in {*kinds.values()}
    }
    return rtn_overlay(layer, formats, {name: scales[kinds[name]] for name in kinds})
