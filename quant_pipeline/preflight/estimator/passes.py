"""Count the cost of each pass that a run makes, on one layer of each kind."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from quant_pipeline.calibration.codes import LayerCodes, dequantized, format_inputs
from quant_pipeline.calibration.data_free import quantize_matrices
from quant_pipeline.calibration.folding.tracing import Tracer
from quant_pipeline.calibration.head import calibrate_head
from quant_pipeline.calibration.job import Job
from quant_pipeline.calibration.methods import method_for
from quant_pipeline.calibration.one_layer import calibrate_layer
from quant_pipeline.calibration.passes.output_fisher import sequences_with_gradients, set_aside
from quant_pipeline.calibration.passes.streams import Streams
from quant_pipeline.calibration.variants import NEAREST, ORIGINAL, variants
from quant_pipeline.formats import SOURCE, Format
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.models.inventory import Linear
from quant_pipeline.preflight.estimator.ledger import Cost
from quant_pipeline.preflight.estimator.stand_ins import HollowModel, assumed_wiring
from quant_pipeline.runtime.gradients import earlier_gradients
from quant_pipeline.runtime.layer import Batch, HiddenStates, LayerHook
from quant_pipeline.runtime.memory import keep
from quant_pipeline.runtime.ranks import ranks
from quant_pipeline.runtime.reference import Reference
from quant_pipeline.schema.spec import QuantSpec
from quant_pipeline.search.fisher import MAX_TOKENS, score_layer


@dataclass
class Pass:
    whole: Cost = field(default_factory=Cost)
    # The slowest single layer.
    layer: Cost = field(default_factory=Cost)


class Passes:
    """Runs passes inside `counting`. Every method frees its tensors before it returns."""

    def __init__(self, model: HollowModel, spec: QuantSpec, length: int) -> None:
        self.model, self.ledger, self.spec, self.length = model, model.ledger, spec, length
        self.plan, tracer = spec.plan(), Tracer(model)
        self.linears: dict[int, list[Linear]] = defaultdict(list)
        for name in self.plan:
            self.linears[model.inventory.linears[name].layer].append(model.inventory.linears[name])
        alike = defaultdict(list)
        for index in range(model.inventory.layer_count):
            formats = frozenset(
                (linear.role, self.plan[linear.name]) for linear in self.linears[index]
            )
            alike[tracer.first_of_its_kind(index), formats].append(index)
        # Maps the first layer of each kind to the number of layers of that kind.
        self.kinds = {indices[0]: len(indices) for indices in alike.values()}

    def calibration(self, samples: int, refit: bool = False) -> Pass:
        job = Job.for_spec(self.model, self.spec, Path())
        if refit:
            spec = self.spec
            method = method_for(spec.method, spec.scheme(spec.format), spec.fold)
            job = replace(job, method=method, plans=job.plans[:1])
        if self.spec.data_free:
            return self._each_kind(
                lambda index: quantize_matrices(job, self.linears[index]), 1 / ranks().count
            )
        with self.ledger.apart() as start:
            streams = Streams.start(job, self._tokens(samples))
            if job.method.needs_gradients:
                streams.gradients = self._gradients(samples, start)

        def one_layer(index: int) -> None:
            with self.model.layer(index) as layer:
                with self.ledger.apart():
                    wiring = assumed_wiring(layer, streams.probe)
                calibrate_layer(job, layer, wiring, streams)

        counted = self._each_kind(one_layer)
        with self.ledger.apart() as end:
            if self.spec.head:
                last = streams.quantized or streams.original
                calibrate_head(job, self.spec.scheme(self.spec.head), last, streams.tokens)
        counted.whole.add(start)
        counted.whole.add(end)
        return counted

    def _gradients(self, samples: int, cost: Cost) -> dict[int, list[Tensor]]:
        """Allocate every layer's gradients, and add the passes that compute them to `cost`."""
        rank_tokens = self._tokens(samples)[ranks().share(samples)]
        inputs = self.model.embed(rank_tokens[: sequences_with_gradients(self.model, self.length)])
        hidden = [batch.hidden for batch in inputs.batches]

        def one_layer(index: int) -> None:
            with self.model.layer(index) as layer:
                layer.run(inputs)
                earlier_gradients(layer, inputs, hidden, LayerHook())

        cost.add(self._each_kind(one_layer).whole)
        return {index: set_aside(hidden) for index in range(self.model.inventory.layer_count)}

    def scoring(self, sequences: int, names: tuple[str, ...] = ()) -> Pass:
        """Count a forward pass of the quantized model, and of each baseline in `names`."""
        start = self.model.embed(self._tokens(sequences)[ranks().share(sequences)])
        states = dict.fromkeys([*names, "plan"], start)

        def one_layer(index: int) -> None:
            codes, rotation = self._codes(index, self.plan), self.spec.rotate
            if not names:
                with self.model.layer(index, codes.overlay(rotation, self.model.device)) as layer:
                    states["plan"] = layer.run(states["plan"])
                return
            with self.model.layer(index) as layer:
                for name, variant in variants(
                    layer, codes, {}, rotation, names, {"plan": format_inputs}
                ):
                    states[name] = variant.run(states[name])

        return self._each_kind(one_layer)

    def held_out(self, sequences: int) -> Pass:
        return self.scoring(sequences, (ORIGINAL, NEAREST))

    def logits(self, models: int) -> Cost:
        """Count one sequence's log probabilities for `models` models, compared with the first."""
        # Run two sequences, because one's results are still in memory while the next is computed.
        with self.ledger.apart() as both:
            (batch,) = self.model.embed(self._tokens(1)).batches
            tokens, hidden = self._tokens(2), batch.hidden.expand(2, *batch.hidden.shape[1:])
            states = HiddenStates([Batch(tokens, hidden, [])])
            Reference(self.model, tokens, hidden).qualities(*[states] * (models - 1))
        (cost := Cost()).add(both, 1 / 2)
        return cost

    def sensitivity(self, sequences: int) -> Pass:
        sequences = min(sequences, max(1, MAX_TOKENS // self.length))
        inputs = self.model.embed(self._tokens(sequences)[ranks().share(sequences)])
        hidden = [batch.hidden for batch in inputs.batches]
        waiting = [keep(states.clone()) for states in hidden * self.model.inventory.layer_count]
        formats = {self.spec.format, self.spec.wider or SOURCE} - {SOURCE}

        def one_layer(index: int) -> None:
            candidates = {
                format: self._codes(index, self.spec.plan(format)).overlay(
                    self.spec.rotate, self.model.device
                )
                for format in formats
            }
            with self.model.layer(index) as layer:
                layer.run(inputs)
                score_layer(layer, candidates, inputs, waiting[: len(hidden)])

        return self._each_kind(one_layer)

    def decoding(self) -> Pass:
        """Count copying all codes to the device and dequantizing them there."""

        def one_layer(index: int) -> None:
            for weight in self._codes(index, self.plan).weights.values():
                dequantized(weight, self.model.device)

        return self._each_kind(one_layer)

    def generating(self, rows: int) -> Pass:
        """Count one decoding step of a loaded model, excluding attention over the KV cache."""
        states = [self.model.embed(torch.zeros(rows, 1, dtype=torch.long))]
        counted = Pass()
        for index, count in self.kinds.items():
            with self.model.layer(index) as layer, self.ledger.apart() as cost:
                states.append(layer.run(states.pop()))
            counted.whole.add(cost, count)
        return counted

    def _each_kind(self, one_layer: Callable[[int], object], share: float = 1) -> Pass:
        counted = Pass()
        for index, count in self.kinds.items():
            with self.ledger.apart() as cost:
                one_layer(index)
            counted.whole.add(cost, count * share)
            counted.layer = max(counted.layer, cost, key=lambda layer_cost: layer_cost.seconds)
        return counted

    def _tokens(self, count: int) -> Tensor:
        return torch.zeros(1, self.length, dtype=torch.long).expand(count, -1)

    def _codes(self, index: int, plan: dict[str, str]) -> LayerCodes:
        """Return hollow codes for a layer, and count reading them from disk."""
        formats = self.spec.schemes(
            {linear.name: plan[linear.name] for linear in self.linears[index]}
        )
        weights = {
            linear.name: _hollow_codes(linear, formats[linear.name])
            for linear in self.linears[index]
            if linear.name in formats
        }
        self.ledger.use_disk(
            sum(weight.codes.nbytes + _nbytes(weight.block_scales) for weight in weights.values())
        )
        return LayerCodes(weights)


def _hollow_codes(linear: Linear, format: Format) -> QuantizedWeight:
    quantizer, unit_scale = format.weights, torch.tensor(1.0)
    codes = torch.empty(linear.rows, linear.columns, dtype=torch.float8_e4m3fn)
    scales = torch.empty(quantizer.scale_grid(*codes.shape)) if quantizer.scale_type else None
    return QuantizedWeight(
        format,
        codes,
        scales,
        unit_scale if quantizer.global_scale else None,
        unit_scale if format.calibrated_inputs else None,
    )


def _nbytes(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.nbytes
