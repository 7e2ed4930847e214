"""Read an export's MTP layers from its files, and check that they are the planned ones.

No engine reads these layers unless it speculates, and damage to them only slows it down. So they
are checked here, whichever the engine.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from quant_pipeline.calibration.codes import Codes, dequantized
from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.engines.engine import Engine
from quant_pipeline.inspector.files.all_rules import is_decodable
from quant_pipeline.inspector.files.engine_mapping import check_mtp_layer
from quant_pipeline.inspector.files.exclusions import check_exclusions
from quant_pipeline.inspector.numbers.reader import read_inputs
from quant_pipeline.inspector.numbers.simulation import as_unquantized, linear_input
from quant_pipeline.inspector.stored import StoredCheckpoint
from quant_pipeline.models.decoding import read_plain
from quant_pipeline.models.mtp import mtp_tensors, stored_weights
from quant_pipeline.runtime.layer import Overlay, Transform
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding

# The largest relative size of bfloat16's last bit, as the source is dequantized to that dtype.
TOLERANCE = 2.0**-7


def stored_mtp(model: StreamedModel, folder: Path) -> StoredCheckpoint:
    """Return the part of an export that holds its MTP layers."""
    whole = StoredCheckpoint(folder)
    return whole.part({name: whole.headers[name] for name in _mtp_in(model, whole.headers)})


def as_overlay(stored: StoredCheckpoint, device: str, rounds_inputs: bool = True) -> Overlay:
    """Return the overlay that makes an `MtpModel` compute what these files define."""
    inputs: dict[str, Transform] = {}
    for name in stored.known if rounds_inputs else ():
        inputs[name] = partial(linear_input, read_inputs(stored, name, device))
    # An MTP layer has no KV cache scales of its own, so engines use 1.
    cache = {"": (torch.ones(()), torch.ones(()))} if stored.declared.kv_cache == "fp8" else {}
    return Overlay(as_unquantized(stored), inputs, cache)


def check_stored(
    model: StreamedModel, codes: Codes, stored: StoredCheckpoint, engines: Sequence[Engine]
) -> list[Finding]:
    if not is_decodable(stored):
        message = "Its tensors are not what the quantization config declares."
        return [rules.MTP_LAYER.error("the MTP layer", message)]
    findings = [*_check_values(model, codes, stored)]
    for engine in engines:
        declared = [*check_exclusions(stored, engine), *check_mtp_layer(stored, engine)]
        # For `check`, some of these are only warnings.
        findings += [
            replace(finding, severity="error")
            for finding in declared
            if finding.subject in stored.linears
        ]
    return rules.summarized(findings)


def _mtp_in(model: StreamedModel, names: Iterable[str]) -> list[str]:
    return mtp_tensors(names, read_config(model.folder))


def _check_values(
    model: StreamedModel, codes: Codes, stored: StoredCheckpoint
) -> Iterator[Finding]:
    tensors, quantized = as_unquantized(stored), codes.mtp()
    names = _mtp_in(model, model.inventory.unloaded)
    copied = sorted({*names} - {*stored_weights(quantized, names)})
    planned = {name: partial(read_plain, model.headers[name]) for name in copied}
    planned |= {f"{name}.weight": partial(dequantized, quantized[name]) for name in quantized}
    for name, read in planned.items():
        if name not in tensors:
            yield rules.MTP_LAYER.error(name, "The export lacks this tensor of the MTP layer.")
        elif not _is_close(tensors[name].to(model.device), read(model.device)):
            message = "This tensor of the MTP layer is damaged: it lacks its planned values."
            yield rules.MTP_LAYER.error(name, message)


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    return actual.shape == expected.shape and all(
        torch.allclose(part.float(), wanted.float(), rtol=TOLERANCE, atol=0, equal_nan=True)
        for part, wanted in zip(
            *(x.flatten().split(1 << 26) for x in (actual, expected)), strict=True
        )
    )
