"""One calibration: what it reads, what it is asked for, and where it writes."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from quant_pipeline.calibration.methods import Method, method_for
from quant_pipeline.calibration.prequantized import released_codes
from quant_pipeline.formats import SOURCE, Format
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.models.inventory import Linear
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.schema.spec import QuantSpec


@dataclass(frozen=True)
class Job:
    model: StreamedModel
    spec: QuantSpec
    # For the recipe's own format.
    method: Method
    # The plan to fit, then any others whose codes are wanted on the same folds.
    plans: list[dict[str, str]]
    out: Path

    @classmethod
    def for_recipe(
        cls, model: StreamedModel, spec: QuantSpec, out: Path, method: Method | None = None
    ) -> Self:
        method = method or method_for(spec.method, spec.scheme(spec.format), spec.fold)
        plans = [spec.plan()]
        if spec.wider is not None:
            plans.append(spec.plan(spec.wider) | dict.fromkeys(spec.pinned, SOURCE))
            # A candidate can't be fitted to neighbours that the search hasn't chosen yet.
            method = replace(method, sequential=False)
        return cls(model, spec, method, plans, out)

    def method_for(self, format: Format) -> Method:
        """A pinned format gets the steps that suit it. The search's candidates share theirs."""
        if format.name in (self.spec.format, self.spec.wider):
            return self.method
        return method_for(self.spec.method, format, self.spec.fold)

    def released(self, linears: list[Linear], plan: dict[str, str]) -> dict[str, QuantizedWeight]:
        """The source's own codes, for those of these linears whose planned format holds them."""
        formats = self.formats(plan, {linear.name for linear in linears} & plan.keys())
        return {} if self.spec.rotate else released_codes(self.model, linears, formats)

    def formats(self, plan: dict[str, str], names: set[str]) -> dict[str, Format]:
        """The format of each of these linears that the plan quantizes."""
        return self.spec.schemes({name: plan[name] for name in names})
