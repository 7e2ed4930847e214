"""Count the cost of each pass that a run makes, on one layer of each kind."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from quant_pipeline.calibration.baselines import Baselines
from quant_pipeline.calibration.codes import LayerCodes
from quant_pipeline.calibration.data_free import quantize_matrices
from quant_pipeline.calibration.folding.tracing import Tracer
from quant_pipeline.calibration.head import calibrate_head
from quant_pipeline.calibration.job import Job
from quant_pipeline.calibration.methods import method_for
from quant_pipeline.calibration.one_layer import calibrate_layer
from quant_pipeline.calibration.passes.output_fisher import sequences_with_gradients, set_aside
from quant_pipeline.calibration.passes.streams import Streams
from quant_pipeline.calibration.stacks import in_stacks, stacked
from quant_pipeline.devices.copies import to_host
from quant_pipeline.formats import SOURCE
from quant_pipeline.models.inventory import Linear
from quant_pipeline.preflight.estimator.ledger import Cost
from quant_pipeline.preflight.estimator.sizes import Sizes, hollow_codes
from quant_pipeline.preflight.estimator.stand_ins import HollowModel, assumed_wiring
from quant_pipeline.runtime.finite import is_finite
from quant_pipeline.runtime.gradients import earlier_gradients
from quant_pipeline.runtime.layer import Batch, HiddenStates, LayerHook
from quant_pipeline.runtime.memory import keep
from quant_pipeline.runtime.ranks import ranks
from quant_pipeline.runtime.reference import Reference
from quant_pipeline.schema.spec import QuantSpec
from quant_pipeline.search.fisher import MAX_TOKENS, score_layer

# The shape of the tokens that the export's check runs.
PROBE = (2, 32)
# Gives the bytes that a pass reads from the disk and writes to it for a layer, given its index.
Traffic = Callable[[int], tuple[float, float]]


@dataclass
class Pass:
    whole: Cost = field(default_factory=Cost)
    # The slowest single layer.
    layer: Cost = field(default_factory=Cost)


class Passes:
    """Runs passes inside `counting`. Every method frees its tensors before it returns.

    Each pass feeds a layer's outputs to the next kind of layer, which may need the state that they
    carry, such as sparse attention's indices.
    """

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
        self.sizes = Sizes(model, spec, self.linears)

    def calibration(self, samples: int, refit: bool = False, held_out: int = 0) -> Pass:
        """Count calibration, which also runs the baselines on `held_out` sequences."""
        job = Job.for_spec(self.model, self.spec, Path())
        if refit:
            spec = self.spec
            method = method_for(spec.method, spec.scheme(spec.format), spec.fold)
            job = replace(job, method=method, plans=job.plans[:1])
        folded: dict[int, int] = defaultdict(int)

        def traffic(index: int) -> tuple[float, float]:
            codes = sum(self.sizes.codes(index, plan) for plan in job.plans)
            return self.sizes.source[index], codes + folded[index]

        if self.spec.data_free:
            return self._each_kind(
                lambda index: quantize_matrices(job, self.linears[index]),
                traffic,
                1 / ranks().count,
            )
        with self.ledger.apart() as start:
            streams = Streams.start(job, self._tokens(samples))
            if job.method.needs_gradients:
                streams.gradients = self._gradients(samples, start)
            baselines = self._baselines(held_out) if held_out else None

        def one_layer(index: int) -> None:
            has_folds = bool(job.spec.fold or job.method.smoothing)
            with self.model.layer(index) as layer:
                for _, stack in layer.buffers:
                    is_finite(stack)
                with self.ledger.apart():
                    wiring = assumed_wiring(layer, streams.probe, has_folds)
                fitted = calibrate_layer(job, layer, wiring, streams)
                if baselines:
                    baselines.advance(layer, {}, {})
            folded[index] = sum(t.nbytes for t in (fitted.changed | fitted.unquantized).values())

        counted = self._each_kind(one_layer, traffic)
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
            nonlocal inputs
            with self.model.layer(index) as layer:
                outputs = layer.run(inputs)
                earlier_gradients(layer, inputs, hidden, LayerHook())
            inputs = outputs

        cost.add(self._each_kind(one_layer, lambda index: (2 * self.sizes.source[index], 0)).whole)
        return {index: set_aside(hidden) for index in range(self.model.inventory.layer_count)}

    def scoring(self, sequences: int, baselines: bool = False) -> Pass:
        """Count a forward pass of the quantized model, and optionally of the two baselines."""
        states = [self.model.embed(self._tokens(sequences)[ranks().share(sequences)])]
        others = self._baselines(sequences) if baselines else None

        def one_layer(index: int) -> None:
            overlay = self._codes(index, self.plan).overlay(self.spec.rotate, self.model.device)
            with self.model.layer(index, None if others else overlay) as layer:
                if others:
                    others.advance(layer, {}, {})
                    layer = layer.with_overlay(overlay, in_place=True)
                states.append(layer.run(states.pop()))

        source = self.sizes.source if baselines else self.sizes.unquantized
        return self._each_kind(one_layer, lambda i: (source[i] + self.sizes.codes(i, self.plan), 0))

    def exporting(self, layouts: int) -> Pass:
        """Count writing and checking the decoder layers' codes, on one device."""
        device, probe = self.model.device, self.model.embed(torch.zeros(PROBE, dtype=torch.long))

        def one_layer(index: int) -> None:
            nonlocal probe
            codes = self._codes(index, self.plan)
            stacks = [
                [codes.weights[n] for n in names] for names in in_stacks(codes.weights, device)
            ]
            outlines = [(len(stack), stack[0].format, stack[0].shape) for stack in stacks]
            counts = Counter(outlines)
            for outline, weights in dict(zip(outlines, stacks, strict=True)).items():
                # The packers belong to other libraries. Packing and the reader are each taken to
                # cost as much as dequantizing, which the comparison does too.
                with self.ledger.apart() as cost:
                    stack = stacked(weights, device)
                    stack.dequantize(), stack.moved(to_host)
                    torch.equal(*(stacked(weights, device).dequantize() for _ in range(2)))
                    del stack
                self.ledger.cost.add(cost, layouts * counts[outline])
            with self.model.layer(index, codes.overlay(self.spec.rotate, device)) as layer:
                for _ in range(layouts):
                    layer.run(probe)
                probe = layer.run(probe)

        def traffic(index: int) -> tuple[float, float]:
            codes = self.sizes.codes(index, self.plan)
            return codes + self.sizes.unquantized[index], layouts * codes

        return self._each_kind(one_layer, traffic)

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
            nonlocal inputs
            candidates = {
                format: self._codes(index, self.spec.plan(format)).overlay(
                    self.spec.rotate, self.model.device
                )
                for format in formats
            }
            with self.model.layer(index) as layer:
                outputs = layer.run(inputs)
                score_layer(layer, candidates, inputs, waiting[: len(hidden)])
            inputs = outputs

        def traffic(index: int) -> tuple[float, float]:
            codes = sum(self.sizes.codes(index, self.spec.plan(format)) for format in formats)
            return 2 * self.sizes.source[index] + codes, 0

        return self._each_kind(one_layer, traffic)

    def generating(self, rows: int) -> Pass:
        """Count one decoding step of a loaded model, excluding attention over the KV cache."""
        states = [self.model.embed(torch.zeros(rows, 1, dtype=torch.long))]
        counted = Pass()
        for index, count in self.kinds.items():
            with self.model.layer(index) as layer, self.ledger.apart() as cost:
                states.append(layer.run(states.pop()))
            counted.whole.add(cost, count)
        return counted

    def _each_kind(
        self, one_layer: Callable[[int], object], traffic: Traffic, share: float = 1
    ) -> Pass:
        """Count a pass, in which this rank computes a `share` of the layers.

        The next layer is read and the last one written beside each layer's arithmetic, so a layer
        takes the longer of the two times. Only the first read and the last write overlap nothing.
        """
        counted, machine, ends = Pass(), self.ledger.machine, 0.0
        for index, count in self.kinds.items():
            with self.ledger.apart() as arithmetic:
                one_layer(index)
            (cost := Cost()).add(arithmetic, share)
            read, written = traffic(index)
            ends = max(ends, min(cost.seconds, (read + written) / machine.disk))
            cost.use_disk(machine, read, written, beside=cost.seconds)
            counted.whole.add(cost, count)
            counted.layer = max(counted.layer, cost, key=lambda layer_cost: layer_cost.seconds)
        counted.whole.parts["disk"] += ends
        return counted

    def _baselines(self, sequences: int) -> Baselines:
        start = self.model.embed(self._tokens(sequences)[ranks().share(sequences)])
        return Baselines(start, self.spec.schemes(self.plan))

    def _tokens(self, count: int) -> Tensor:
        return torch.zeros(1, self.length, dtype=torch.long).expand(count, -1)

    def _codes(self, index: int, plan: dict[str, str]) -> LayerCodes:
        """Return hollow codes for a layer. Real ones are mapped, and cost nothing until used."""
        return LayerCodes(hollow_codes(self.linears[index], self.spec, plan))
