"""The inputs, settings and output folder of one calibration."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from quant_pipeline.calibration.methods import Method, method_for
from quant_pipeline.calibration.prequantized import prequantized_codes
from quant_pipeline.formats import SOURCE, Format
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.models.inventory import Linear
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.schema.spec import QuantSpec


@dataclass(frozen=True)
class Job:
    model: StreamedModel
    spec: QuantSpec
    # The method for the spec's base format.
    method: Method
    # The plan to fit, followed by any other candidate plans to fit on the same folds.
    plans: list[dict[str, str]]
    out: Path

    @classmethod
    def for_spec(
        cls, model: StreamedModel, spec: QuantSpec, out: Path, method: Method | None = None
    ) -> Self:
        method = method or method_for(spec.method, spec.scheme(spec.format), spec.fold)
        plans = [spec.plan()]
        if spec.wider is not None:
            plans.append(spec.plan(spec.wider) | dict.fromkeys(spec.pinned, SOURCE))
            # Sequential fitting needs the earlier layers' formats, which the search has yet to
            # choose.
            method = replace(method, sequential=False)
        return cls(model, spec, method, plans, out)

    def method_for(self, format: Format) -> Method:
        """Return the method for a format.

        The search's two candidates share the job's method, and a pinned format gets its own. Only
        4-bit formats are fitted to the whole model's loss.
        """
        if format.name == self.spec.format:
            return self.method
        if format.name == self.spec.wider:
            return replace(self.method, saliency=False, two_sided=False)
        return method_for(self.spec.method, format, self.spec.fold)

    def prequantized_codes(
        self, linears: list[Linear], plan: dict[str, str]
    ) -> dict[str, QuantizedWeight]:
        """Return a pre-quantized source's own codes, if the planned format holds them exactly."""
        formats = self.formats(plan, {linear.name for linear in linears} & plan.keys())
        return {} if self.spec.rotate else prequantized_codes(self.model, linears, formats)

    def formats(self, plan: dict[str, str], names: set[str]) -> dict[str, Format]:
        """Return the format of each named linear layer that the plan quantizes."""
        return self.spec.schemes({name: plan[name] for name in names})
