"""A run's size and disk, by the model's dimensions, and what a machine lacks. Has no torch."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from rich.filesize import decimal

from quant_pipeline.devices.gpus import device_kind
from quant_pipeline.devices.memory import device_memory
from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.schema.dimensions import Dimensions
from quant_pipeline.schema.facts import RecipeFacts
from quant_pipeline.schema.request import Request, flag
from quant_pipeline.schema.spec import QuantSpec

# A run's peak on each device, or None if that can't be told.
PeakOf = Callable[[Request], int | None]


@dataclass(frozen=True)
class Estimate:
    bits: float
    # The source's files, and what they take in memory once decoded.
    source_bytes: int
    loaded_bytes: int
    bytes: int
    disk_bytes: int


def estimate(request: Request, facts: RecipeFacts, source_bytes: int | None = None) -> Estimate:
    """The files' size also counts weights that no config describes."""
    model, spec = Dimensions.of(facts), QuantSpec.from_json(facts["recipe"])
    described = model.weights * model.weight_bytes
    source_bytes = source_bytes or described
    loaded_bytes = described if "released_as" in facts else source_bytes
    # Older stores lack the first.
    narrow = model.quantized_bits or model.quantized * spec.scheme(spec.format).weights.bits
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
        disk_bytes=_disk(request, model, facts["layouts"], size),
    )


def memory_bound(request: Request, facts: RecipeFacts) -> int:
    """Far more than a run can need of a device, with nothing taken in pieces.

    It only spares small models the estimator's second or two. Streams are not in it: they spill.
    """
    model, length = Dimensions.of(facts), request.length or 0
    ends = model.weights - model.decoder_weights + model.vocabulary * model.hidden
    floats = 8 * ends + 4 * model.largest_layer + model.largest_hessians + 16 * model.largest_solve
    return 2 * 10**9 + 4 * (floats + 8 * length * (model.vocabulary + 16 * model.hidden))


def _disk(request: Request, model: Dimensions, layouts: dict[str, str], size: int) -> int:
    """What the run writes: codes at a byte each, every layout, and activations if they spill."""
    candidates = 3 if request.has_budget else 1  # Narrow, wide, and refitted to the plan.
    codes = candidates * model.quantized * 1.25
    tokens = (request.samples or 0) * (request.length or 0)
    activations = 3 * tokens * model.hidden * model.weight_bytes
    spilled = activations if activations > device_memory("cpu").total / 2 else 0
    return round(codes + len(set(layouts.values())) * size + spilled)


def shortages(request: Request, facts: RecipeFacts, folder: Path, peak_of: PeakOf) -> list[Refusal]:
    """What this machine lacks for the run. `folder` is on the disk that it would write to."""
    memory = "GPU memory" if device_kind(request.device) == "cuda" else "memory"
    total = device_memory(request.device).total
    limits = (
        (Refusal, memory, peak_of, total),
        # A full disk passes, so the nightly run may try again.
        (
            Unavailable,
            "free disk",
            lambda one: estimate(one, facts).disk_bytes,
            shutil.disk_usage(folder).free,
        ),
    )
    return [one for limit in limits for one in shortage(request, *limit)]


def shortage(
    request: Request, refusal: type[Refusal], what: str, need: PeakOf, there: int
) -> Iterator[Refusal]:
    if (needed := need(request) or 0) <= there:
        return
    enough = (
        f"{flag(option)} {value}"
        for option, value in _savings(request, by_samples=refusal is Unavailable)
        if (need(request.model_copy(update={option: value})) or 0) <= there
    )
    choices = [*islice(enough, 1), f"a machine with more {what}"]
    yield refusal(
        f"The run needs about {decimal(needed)} of {what}, and there is {decimal(there)}.",
        f"Use {', or '.join(choices)}. --ignore-estimates tries anyway.",
    )


def _savings(request: Request, by_samples: bool) -> Iterator[tuple[str, int | str]]:
    """Changes to one option that may make a run smaller, those that cost least accuracy first."""
    for option in ("samples", "length") if by_samples else ("length",):
        yield from (
            (option, max(8, (getattr(request, option) or 0) >> halvings)) for halvings in (1, 2)
        )
    yield from (("method", method) for method in ("gptq", "rtn") if method != request.method)
