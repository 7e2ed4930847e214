"""The blocking checks of the `exported_checkpoint` asset."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from quant_pipeline.calibration.codes import Codes, LayerCodes
from quant_pipeline.checkpoint.config import declared_dtype
from quant_pipeline.checkpoint.encoded import plain_headers
from quant_pipeline.engines.engine import Engine
from quant_pipeline.export.against_plan import (
    Headers,
    Written,
    compare_with_plan,
    departures,
    undecodable,
)
from quant_pipeline.inspector.files.all_rules import check_files, compare_files, is_decodable
from quant_pipeline.inspector.stored import StoredCheckpoint
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding
from quant_pipeline.schema.request import Request

# The check that reports each rule's findings. All other rules belong to `_CONTRACT`.
_CHECK_OF_RULE = {
    rules.ENGINE_ARCHITECTURE.id: "engine_maps_every_tensor",
    rules.TENSOR_NAMES.id: "nothing_is_lost",
    rules.WEIGHTS_KEPT.id: "nothing_is_lost",
    rules.TOKENIZER_KEPT.id: "nothing_is_lost",
    rules.CONFIG_KEPT.id: "nothing_is_lost",
    rules.FUNCTION_KEPT.id: "logits_match_plan",
    rules.PACKED_VALUES.id: "logits_match_plan",
}
_CONTRACT = "files_meet_contract"


def check_export(
    request: Request,
    source: Path,
    codes: Codes,
    readers: Mapping[Path, list[Engine]],
    device: str,
    parts: Iterator[Written] | None = None,
) -> dict[str, list[Finding]]:
    """Run every check. `readers` maps each layout's folder to the engines it was written for.

    If the files have yet to be written, `parts` writes them, and each part is checked in turn.
    """
    original, model = StoredCheckpoint(source, plain_headers(source)), StreamedModel(source, device)
    compared = compare_with_plan(model, codes, parts or _finished_parts(model, codes, readers))
    head = {model.inventory.head.name: codes.spec.head} if codes.spec.head else {}
    formats = codes.spec.schemes(codes.plan | head)
    formats |= {name: weight.format for name, weight in codes.mtp().items()}
    findings: list[Finding] = []
    for folder, engines in readers.items():
        checkpoint = StoredCheckpoint(folder)
        findings += check_files(checkpoint, engines, request.deployment)
        findings += compare_files(checkpoint, original)
        findings += _note_dtype(checkpoint, model)
        findings += (departed := [*departures(checkpoint, formats)])
        if departed or not is_decodable(checkpoint):
            findings.append(undecodable(folder))
    findings += compared

    checks: dict[str, list[Finding]] = {name: [] for name in (_CONTRACT, *_CHECK_OF_RULE.values())}
    for finding in rules.summarized(findings):
        checks[_CHECK_OF_RULE.get(finding.rule, _CONTRACT)].append(finding)
    return checks


def _note_dtype(checkpoint: StoredCheckpoint, model: StreamedModel) -> Iterator[Finding]:
    source_dtype = str(model.inventory.dtype).removeprefix("torch.")
    declared = declared_dtype(checkpoint.config)
    if declared != source_dtype:
        message = (
            f"The source is {source_dtype}. Engines run this format as {declared}, so the config "
            "declares that dtype."
        )
        yield rules.FIRST_FORWARD.warning("config.json", message, "")


def _finished_parts(
    model: StreamedModel, codes: Codes, folders: Collection[Path]
) -> Iterator[Written]:
    """Divide finished checkpoints into their decoder layers, the MTP layer's codes and the rest."""
    count, inventory = codes.layer_count, model.inventory
    layers = {f"{inventory.stack}.{index}.": index for index in range(count)}
    layers |= {f"{inventory.head.name}.": count - 1} if codes.spec.head else {}
    mtp = codes.mtp()
    parts: list[dict[Path, Headers]] = [
        {folder: {} for folder in folders} for _ in range(count + 2)
    ]
    for folder in folders:
        for name, info in StoredCheckpoint(folder).headers.items():
            index = next((layers[start] for start in layers if name.startswith(start)), None)
            module, _, leaf = name.rpartition(".")
            if index is None:
                index = count if module in mtp and leaf != "bias" else count + 1
            parts[index][folder][name] = info
    for index in range(count):
        yield Written(codes.layer(index), parts[index])
    if mtp:
        yield Written(LayerCodes(mtp), parts[count])
    yield Written(None, parts[count + 1])
