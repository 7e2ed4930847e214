"""Decide how each linear layer of a decoder layer is fitted, and in how many passes."""

from dataclasses import dataclass

from quant_pipeline.calibration.folding.tracing import Wiring
from quant_pipeline.calibration.job import Job
from quant_pipeline.calibration.passes.chunks import Chunk, hessian_chunks
from quant_pipeline.calibration.passes.partial_forward import (
    RESULT,
    ROUTING,
    Key,
    PartialForward,
    nothing,
)
from quant_pipeline.calibration.passes.streams import Streams
from quant_pipeline.errors import Refusal
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.runtime.layer import HiddenStates, Layer, LayerHook
from quant_pipeline.runtime.memory import has_room
from quant_pipeline.runtime.ranks import ranks


@dataclass(frozen=True)
class Schedule:
    """The work that one decoder layer needs."""

    layer: Layer
    # Links that touch a reused pre-quantized weight are removed, so that it is never folded.
    wiring: Wiring
    # The layer's linear layers that are in the plan.
    planned: set[str]
    # For each of the job's plans: this rank's codes that are reused from a pre-quantized source,
    # and the names of those of all ranks.
    prequantized: list[dict[str, QuantizedWeight]]
    reused: list[set[str]]
    # The linear layers that are fitted independently: those of the routed experts, and the others
    # in chunks whose Hessians fit in memory.
    independent_experts: set[str]
    chunks: list[Chunk]
    # The linear layers that are fitted in forward order, to their inputs in the quantized model.
    sequential: set[str]
    # Whether the layer's input is read only once, so that the first pass may overwrite it.
    is_one_pass: bool


def schedule_layer(job: Job, layer: Layer, wiring: Wiring) -> Schedule:
    method = job.method
    planned = {linear.name for linear in layer.linears} & job.plans[0].keys()
    _refuse_unreached(layer, wiring, planned)
    prequantized = [_own_prequantized(job, layer, plan) for plan in job.plans]
    reused = [*map(_names_on_all_ranks, prequantized)]
    wiring = wiring.without_links_to(_never_folded(job, layer, reused))

    experts = {linear.name for linear in layer.linears if linear.expert is not None}
    routed = {*filter(layer.is_routed, experts)}
    unordered = {*reused[0], *wiring.sharing_inputs_with(wiring.repeated)}
    unordered |= experts - routed if wiring.expert_roles and method.sequential_experts else experts
    sequential = planned - unordered if method.sequential else set()
    independent = planned - sequential - set.intersection(*reused)

    chunks = [Chunk(independent - routed, [])]
    if method.compensate:
        chunks = hessian_chunks(layer, wiring, independent - routed)
    reads_input_again = sequential or job.spec.kv_cache or method.needs_gradients
    is_one_pass = len(chunks) == 1 and not reads_input_again
    return Schedule(
        layer,
        wiring,
        planned,
        prequantized,
        reused,
        independent & routed,
        chunks,
        sequential,
        is_one_pass,
    )


def original_forwards(
    schedule: Schedule, streams: Streams, states: HiddenStates
) -> list[PartialForward]:
    """Return a forward pass for each batch of `states`, which are the original model's.

    They cache the intermediate activations that later steps need, if memory allows.
    """
    layer, wiring, sequential = schedule.layer, schedule.wiring, schedule.sequential
    needed: set[Key] = {RESULT}
    dense = sequential - {linear.name for linear in layer.linears if linear.expert is not None}
    needed.update(("input", name) for name in wiring.leaders(dense))
    needed.update(ROUTING[:1] if dense != sequential else ())
    needed.update(("output", name) for name in wiring.writers if sequential)
    fits = False
    if not schedule.is_one_pass and len(schedule.chunks) == 1:
        sample = PartialForward(layer.skipping_experts(streams.probe), needed.__contains__)
        sample.run(layer, LayerHook())
        size = sample.nbytes * streams.original.token_count // streams.probe.tokens.numel()
        copy = sum(parameter.nbytes for parameter in layer.parameters.values())
        reserve = schedule.chunks[0].nbytes + copy + streams.reserve_for(layer)
        fits = has_room(size + reserve, layer.device)
    should_cache = needed.__contains__ if fits else nothing
    return [PartialForward(batch, should_cache) for batch in states.batches]


def _own_prequantized(job: Job, layer: Layer, plan: dict[str, str]) -> dict[str, QuantizedWeight]:
    own = [linear for linear in layer.linears if layer.owns(linear.weight)]
    return job.prequantized_codes(own, plan)


def _names_on_all_ranks(codes: dict[str, QuantizedWeight]) -> set[str]:
    return set().union(*ranks().gather(set(codes)))


def _never_folded(job: Job, layer: Layer, reused: list[set[str]]) -> set[str]:
    """Return the linear layers whose pre-quantized codes any candidate format reuses.

    The spec's candidates count as well as the job's plans, so that a refit folds exactly as the
    first calibration did.
    """
    plans = [job.spec.plan(format) for format in dict.fromkeys([job.spec.format, job.spec.wider])]
    others = (_own_prequantized(job, layer, plan) for plan in plans if plan not in job.plans)
    return set().union(*reused, *map(_names_on_all_ranks, others))


def _refuse_unreached(layer: Layer, wiring: Wiring, planned: set[str]) -> None:
    if unreached := sorted(planned.intersection(wiring.unreached)):
        raise Refusal(
            f"{layer.name} never calls {unreached[0]} as a linear layer on the calibration data, "
            "so it can't be calibrated.",
            "Exclude it with --exclude, and add --dequantize if the source holds it quantized.",
        )
