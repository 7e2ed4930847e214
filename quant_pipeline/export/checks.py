"""The blocking checks of the `exported_checkpoint` asset."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from quant_pipeline.calibration.codes import Codes
from quant_pipeline.checkpoint.config import declared_dtype
from quant_pipeline.checkpoint.encoded import plain_headers
from quant_pipeline.engines.contract import scheme_in
from quant_pipeline.engines.engine import Engine
from quant_pipeline.export.against_plan import compare_with_plan
from quant_pipeline.formats import SOURCE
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
    request: Request, source: Path, codes: Codes, readers: Mapping[Path, list[Engine]], device: str
) -> dict[str, list[Finding]]:
    """Run every check. `readers` maps each layout's folder to the engines it was written for."""
    original, model = StoredCheckpoint(source, plain_headers(source)), StreamedModel(source, device)
    findings: list[Finding] = []
    decodable = []
    for folder, engines in readers.items():
        checkpoint = StoredCheckpoint(folder)
        findings += check_files(checkpoint, engines, request.tp, request.gpu)
        findings += compare_files(checkpoint, original)
        findings += _note_dtype(checkpoint, model)
        findings += (
            departures := list(_check_formats(checkpoint, codes, model.inventory.head.name))
        )
        if is_decodable(checkpoint) and not departures:
            decodable.append(checkpoint)
        else:
            findings.append(
                rules.PACKED_VALUES.error(folder.name, "The files can't be decoded as planned.", "")
            )
    if decodable:
        findings += compare_with_plan(model, codes, decodable)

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


def _check_formats(checkpoint: StoredCheckpoint, codes: Codes, head: str) -> Iterator[Finding]:
    stored = {name: scheme for name, (_, scheme) in checkpoint.known.items()}
    formats = codes.spec.schemes(codes.plan | ({head: codes.spec.head} if codes.spec.head else {}))
    for name in formats | stored:
        planned, found = formats.get(name), stored.get(name)
        if not (
            planned and found and scheme_in(checkpoint.declared.layout, planned).is_like(found)
        ):
            in_plan, in_files = (scheme.name if scheme else SOURCE for scheme in (planned, found))
            yield rules.LAYERS_QUANTIZED.error(
                name, f"The plan has {in_plan}, the files {in_files}."
            )
