"""Estimate a run's size and disk use from the model's dimensions, without importing torch."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from quant_pipeline.data.parts import part_sizes
from quant_pipeline.devices.memory import device_memory
from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.formats import SOURCE
from quant_pipeline.schema.dimensions import Dimensions
from quant_pipeline.schema.facts import RecipeFacts
from quant_pipeline.schema.request import Request, flag
from quant_pipeline.schema.spec import QuantSpec


@dataclass(frozen=True)
class Estimate:
    bits: float
    # The size of the source's files, and of its weights in memory once they are dequantized.
    source_bytes: int
    loaded_bytes: int
    bytes: int
    disk_bytes: int


def estimate(
    request: Request,
    facts: RecipeFacts,
    source_bytes: int | None = None,
    host_memory: float | None = None,
) -> Estimate:
    """Estimate the checkpoint's size and the run's disk use.

    `source_bytes` is the real size of the source, which includes weights that no config describes.
    `host_memory` is that of the machine that will calibrate, if it is not this one.
    """
    model, spec = Dimensions.of(facts), QuantSpec.from_json(facts["recipe"])
    described = model.weights * model.weight_bytes
    described_as_released = described - facts.get("released_savings", 0)
    source_bytes = source_bytes or described_as_released
    loaded_bytes = described if "released_as" in facts else source_bytes
    # Older manifests have no `quantized_bits`.
    quantized_bits = model.quantized_bits or model.quantized * spec.scheme(spec.format).weights.bits
    unquantized_bits = (model.counted - model.quantized) * model.weight_bytes * 8
    # With --max-kl the plan is not known beforehand, so this is a lower bound.
    bits = request.bits or (quantized_bits + unquantized_bits) / model.counted
    size = round(loaded_bytes + model.counted * (bits / 8 - model.weight_bytes))
    size += model.head_bytes
    if "released_savings" in facts:  # The files may hold more, such as an MTP layer.
        size += max(0, source_bytes - described_as_released)
    exports = len({*facts["layouts"].values()}) * size
    return Estimate(
        bits=bits,
        source_bytes=source_bytes,
        loaded_bytes=loaded_bytes,
        bytes=size,
        disk_bytes=_disk(request, model, spec, quantized_bits, exports, host_memory),
    )


def memory_bound(request: Request, facts: RecipeFacts) -> int:
    """Return a generous upper bound on a run's device memory, assuming that nothing is chunked.

    It only spares small models the second or two that the estimator takes. Hidden states are not
    counted, because they spill to host memory or disk.
    """
    model, length = Dimensions.of(facts), request.length or 0
    outside_decoder = model.weights - model.decoder_weights + model.vocabulary * model.hidden
    floats = (
        8 * outside_decoder
        + 4 * model.largest_layer
        + model.largest_hessians
        + 16 * model.largest_solve
    )
    return 2 * 10**9 + 4 * (floats + 8 * length * (model.vocabulary + 16 * model.hidden))


def _disk(
    request: Request,
    model: Dimensions,
    spec: QuantSpec,
    quantized_bits: float,
    exports: int,
    host_memory: float | None,
) -> int:
    """Return the peak of what a run writes, apart from the copy in `--output`."""
    codes = quantized_bits / 8
    if spec.head:
        codes += model.vocabulary * model.hidden * spec.scheme(spec.head).weights.bits / 8
    if spec.wider:
        # A search also stores the higher-precision codes, and those of a refitted plan. Folded
        # weights are kept with both, because a plan may leave them unquantized.
        wider = 0 if spec.wider == SOURCE else spec.scheme(spec.wider).weights.bits / 8
        refit = model.counted * request.bits / 8 if request.bits else model.quantized * wider
        codes += model.quantized * (wider + 2 * spec.fold * model.weight_bytes) + max(refit, codes)
    sequence = (request.length or 0) * model.hidden * model.weight_bytes
    baselines = 2 * part_sizes(request.samples or 0)["held_out"] * sequence
    activations = 0 if spec.data_free else 3 * (request.samples or 0) * sequence
    spilled = activations if activations > (host_memory or device_memory("cpu").total) / 2 else 0
    # Spilled activations are gone by the time of the export.
    return round(codes + baselines + max(exports, spilled))


def disk_shortage(request: Request, facts: RecipeFacts, folder: Path) -> list[Refusal]:
    """Return a refusal if the disk that holds `folder` is too small for the run."""
    free = shutil.disk_usage(folder).free

    def first_that_fits(variants: list[Request]) -> int | None:
        sizes = (estimate(variant, facts).disk_bytes for variant in variants)
        return next((index for index, size in enumerate(sizes) if size <= free), None)

    needed = estimate(request, facts).disk_bytes
    # A full disk is a transient error, so the nightly run may try again.
    return shortage(request, Unavailable, "free disk", needed, free, first_that_fits)


def shortage(
    request: Request,
    refusal: type[Refusal],
    resource: str,
    needed: int,
    available: int,
    first_that_fits: Callable[[list[Request]], int | None],
) -> list[Refusal]:
    """Return a refusal if the run needs more than is available, with an option that would fit."""
    if needed <= available:
        return []
    savings = [*_savings(request, by_samples=refusal is Unavailable)]
    index = first_that_fits([request.model_copy(update=dict([saving])) for saving in savings])
    choices = [f"a machine with more {resource}"]
    if index is not None:
        option, value = savings[index]
        choices.insert(0, f"{flag(option)} {value}")
    cause = f"The run needs about {decimal(needed)} of {resource}"
    fix = f"Use {', or '.join(choices)}. --ignore-estimates tries anyway."
    return [refusal(f"{cause}, and there is {decimal(available)}.", fix)]


def _savings(request: Request, by_samples: bool) -> Iterator[tuple[str, int | str]]:
    """Yield changes to one option that may shrink a run, from the least loss of accuracy up."""
    for option in ("samples", "length") if by_samples else ("length",):
        yield from (
            (option, max(8, (getattr(request, option) or 0) >> halvings)) for halvings in (1, 2)
        )
    yield from (("method", method) for method in ("gptq", "rtn") if method != request.method)
