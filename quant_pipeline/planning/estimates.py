"""A run's size, memory, disk and time, from the model's dimensions. Imports no torch."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

from rich.filesize import decimal

from quant_pipeline.data.parts import part_sizes
from quant_pipeline.devices.gpus import device_kind
from quant_pipeline.devices.memory import device_memory
from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.facts import RecipeFacts
from quant_pipeline.recipe import Recipe
from quant_pipeline.request import Request, flag

# The libraries, and one batch's temporaries.
BASE_BYTES = 800 * 10**6
# Float32 copies of one matrix and its Hessian that the solver holds at its peak.
SOLVER_COPIES = {"rtn": 1, "gptq": 6, "best": 9}
# The work of each method, in passes over the calibration text and in solves of every layer.
PASSES = {"rtn": 2, "gptq": 2, "best": 5}
SOLVES = {"rtn": 0, "gptq": 1, "best": 4}


@dataclass(frozen=True)
class Dimensions:
    layers: int
    hidden: int
    vocabulary: int
    # Bytes of one weight in the source.
    weight_bytes: int
    # Counts of weights: all, the decoder's layers, its largest layer, the linears that count
    # towards `bits`, those to be quantized, and those of them that one token meets.
    weights: int
    decoder_weights: int
    largest_layer: int
    counted: int
    quantized: int
    active: int
    # Entries of the Hessians: those of the largest layer, and those that one token adds to.
    largest_hessians: int
    active_hessians: int
    # Entries of the largest matrix and its Hessian.
    largest_solve: int
    # Multiplications in one solve of every layer.
    solver_products: int
    # What those to be quantized take before any search, and what quantizing the head adds.
    quantized_bits: int = 0
    head_bytes: int = 0


@dataclass(frozen=True)
class Estimate:
    bits: float
    # The source's files, and what they take in memory once decoded.
    source_bytes: int
    loaded_bytes: int
    bytes: int
    memory_bytes: int
    disk_bytes: int
    # Floating-point operations. `plan` turns them into time.
    operations: float


def estimate(request: Request, facts: RecipeFacts, source_bytes: int | None = None) -> Estimate:
    """The files' size also counts weights that no config describes."""
    model, recipe = Dimensions(**facts["dimensions"]), Recipe.from_json(facts["recipe"])
    described = model.weights * model.weight_bytes
    source_bytes = source_bytes or described
    loaded_bytes = described if "released_as" in facts else source_bytes
    # Older stores lack the first.
    narrow = model.quantized_bits or model.quantized * recipe.scheme(recipe.format).weights.bits
    left = (model.counted - model.quantized) * model.weight_bytes * 8
    # With --max-kl the plan is not known beforehand, and this is the least that it can be.
    bits = request.bits or (narrow + left) / model.counted
    size = round(loaded_bytes + model.counted * (bits / 8 - model.weight_bytes))
    size += model.head_bytes
    return Estimate(
        bits=bits,
        source_bytes=source_bytes,
        loaded_bytes=loaded_bytes,
        bytes=size,
        memory_bytes=_memory(request, model),
        disk_bytes=_disk(request, model, facts["layouts"], size),
        operations=_operations(request, model, recipe.data_free),
    )


def _memory(request: Request, model: Dimensions) -> int:
    """The peak of calibration. Activations are not in it, as they spill to disk."""
    ends = min(model.weights - model.decoder_weights, 2 * model.vocabulary * model.hidden)
    loaded = (ends + 2 * model.largest_layer) * model.weight_bytes
    hessians = 0 if request.method == "rtn" else model.largest_hessians
    copies = SOLVER_COPIES[request.method] * model.largest_solve
    solver = 4 * (2 * model.largest_layer + hessians + copies)
    logits = 4 * 4 * (request.length or 0) * model.vocabulary
    return BASE_BYTES + loaded + max(solver, logits)


def _disk(request: Request, model: Dimensions, layouts: dict[str, str], size: int) -> int:
    """What the run writes: codes at a byte each, every layout, and activations if they spill."""
    candidates = 3 if request.has_budget else 1  # Narrow, wide, and refitted to the plan.
    codes = candidates * model.quantized * 1.25
    tokens = (request.samples or 0) * (request.length or 0)
    activations = 3 * tokens * model.hidden * model.weight_bytes
    spilled = activations if activations > device_memory("cpu").total / 2 else 0
    return round(codes + len(set(layouts.values())) * size + spilled)


def _operations(request: Request, model: Dimensions, data_free: bool) -> float:
    parts = {
        name: n * (request.length or 0) for name, n in part_sizes(request.samples or 0).items()
    }
    if data_free:
        parts |= {"calibration": 0, "search": 0}
    body, head = 2 * model.active, 2 * model.vocabulary * model.hidden
    hessians = 0 if request.method == "rtn" else 2 * model.active_hessians
    calibration = parts["calibration"] * (PASSES[request.method] * body + hessians)
    calibration += SOLVES[request.method] * 2 * model.solver_products
    # The original, the plan, nearest rounding and the engine each see the held-out text.
    testing = 4 * parts["held_out"] * (body + head)
    searching = 2 * calibration + 12 * parts["search"] * (body + head) if request.has_budget else 0
    writing = sum(parts.values()) * (body + head) if "self" in request.calibration else 0
    return calibration + testing + searching + writing


def shortages(request: Request, facts: RecipeFacts, folder: Path) -> list[Refusal]:
    """What this machine lacks for the run. `folder` is on the disk that it would write to."""
    memory = "GPU memory" if device_kind(request.device) == "cuda" else "memory"
    limits = (
        (Refusal, memory, attrgetter("memory_bytes"), device_memory(request.device).total),
        # A full disk passes, so the nightly run may try again.
        (Unavailable, "free disk", attrgetter("disk_bytes"), shutil.disk_usage(folder).free),
    )
    lacking = []
    for refusal, what, need, there in limits:
        if (needed := need(estimate(request, facts))) > there:
            enough = [
                f"{flag(option)} {value}"
                for option, value in _savings(request)
                if need(estimate(request.model_copy(update={option: value}), facts)) <= there
            ]
            choices = [*enough[:1], f"a machine with more {what}"]
            lacking.append(
                refusal(
                    f"The run needs about {decimal(needed)} of {what}, and there is "
                    f"{decimal(there)}.",
                    f"Use {', or '.join(choices)}. --ignore-estimates tries anyway.",
                )
            )
    return lacking


def _savings(request: Request) -> Iterator[tuple[str, int | str]]:
    """Changes to one option that may make a run smaller, those that cost least accuracy first."""
    for option in ("samples", "length"):
        yield from (
            (option, max(8, (getattr(request, option) or 0) >> halvings)) for halvings in (1, 2)
        )
    yield from (("method", method) for method in ("gptq", "rtn"))


def refuse_if_too_large(request: Request, facts: RecipeFacts, folder: Path) -> None:
    if not request.ignore_estimates and (lacking := shortages(request, facts, folder)):
        raise lacking[0]
