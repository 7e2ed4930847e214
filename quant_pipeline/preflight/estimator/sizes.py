"""The sizes of a run's files, layer by layer, and codes of those sizes that hold no values."""

from collections import defaultdict
from collections.abc import Mapping

import torch

from quant_pipeline.formats import SOURCE
from quant_pipeline.formats.packing import SCALE_DTYPES
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.models.inventory import Linear
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.schema.spec import QuantSpec


class Sizes:
    def __init__(
        self, model: StreamedModel, spec: QuantSpec, linears: Mapping[int, list[Linear]]
    ) -> None:
        """`linears` has the planned linear layers of each decoder layer."""
        self._spec, self._linears = spec, linears
        stack, views = model.layer_name(0).removesuffix("0"), model.inventory.views
        quantized = {model.inventory.linears[name].source for name in spec.linears}
        # The bytes of each decoder layer in the source, and of its tensors that stay unquantized.
        self.source: dict[int, int] = defaultdict(int)
        self.unquantized: dict[int, int] = defaultdict(int)
        for name, info in model.headers.items():
            parameter = views[name].parameter if name in views else name
            if parameter.startswith(stack):
                index = int(parameter.removeprefix(stack).partition(".")[0])
                self.source[index] += info.end - info.start
                self.unquantized[index] += 0 if name in quantized else info.end - info.start
        # The embeddings and the head, which every pass reads before its first layer.
        self.outer = model.source_bytes - sum(self.source.values())
        # The block scales of the whole plan.
        formats, known = spec.schemes(spec.plan()), model.inventory.linears
        bits = {f.name: f.weights.bits - f.weights.element.bits for f in formats.values()}
        self.scales = sum(
            known[n].rows * known[n].columns * bits[formats[n].name] / 8 for n in formats
        )

    def codes(self, index: int, plan: Mapping[str, str]) -> float:
        """Return the bytes of a layer's codes and block scales, in the store or in an export."""
        weights: dict[str, int] = defaultdict(int)
        for linear in self._linears[index]:
            weights[plan[linear.name]] += linear.rows * linear.columns
        weights.pop(SOURCE, None)
        return sum(n * self._spec.scheme(name).weights.bits / 8 for name, n in weights.items())


def hollow_codes(
    linears: list[Linear], spec: QuantSpec, plan: Mapping[str, str]
) -> dict[str, QuantizedWeight]:
    alike = defaultdict(list)
    for linear in (linear for linear in linears if plan[linear.name] != SOURCE):
        alike[plan[linear.name], linear.rows, linear.columns].append(linear.name)
    weights, one = {}, torch.tensor(1.0)
    for (name, rows, columns), names in alike.items():
        format = spec.scheme(name)
        quantizer, count = format.weights, len(names)
        dtype = torch.uint8 if quantizer.element.bits == 4 else torch.float8_e4m3fn
        codes = torch.empty(count, rows, columns * quantizer.element.bits // 8, dtype=dtype)
        scales = [None] * count
        if quantizer.scale_type:
            grid = quantizer.scale_grid(rows, columns)
            scales = [*torch.empty(count, *grid, dtype=SCALE_DTYPES[quantizer.scale_type])]
        scalars = one if quantizer.global_scale else None, one if format.calibrated_inputs else None
        for linear_name, matrix, blocks in zip(names, codes, scales, strict=True):
            weights[linear_name] = QuantizedWeight(format, matrix, blocks, *scalars)
    return weights
