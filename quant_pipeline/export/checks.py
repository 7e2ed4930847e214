"""The blocking checks of `exported_checkpoint`."""

from collections.abc import Iterator
from pathlib import Path

from quant_pipeline import rules
from quant_pipeline.calibration.codes import Codes
from quant_pipeline.checks.files.all_rules import check_files, compare_files, is_decodable
from quant_pipeline.checks.stored import StoredCheckpoint
from quant_pipeline.engines.engine import parse_engine
from quant_pipeline.engines.serving import layout_for
from quant_pipeline.export.against_plan import compare_with_plan
from quant_pipeline.findings import Finding
from quant_pipeline.formats import FORMATS, SOURCE
from quant_pipeline.models.streaming import StreamedModel
from quant_pipeline.request import Request

# The check that each rule's findings count against. All others are of the contract.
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
    request: Request, source: Path, codes: Codes, folders: dict[str, Path], device: str
) -> dict[str, list[Finding]]:
    original = StoredCheckpoint(source)
    config, formats = original.config, set(codes.plan.values())
    engines = [parse_engine(text) for text in request.engine]
    findings: list[Finding] = []
    decodable = []
    for layout, folder in folders.items():
        checkpoint = StoredCheckpoint(folder)
        readers = [e for e in engines if layout_for(e, formats, config, request.gpu) == layout]
        findings += check_files(checkpoint, readers, request.tp, request.gpu)
        findings += compare_files(checkpoint, original)
        findings += (departures := list(_check_formats(checkpoint, codes)))
        if is_decodable(checkpoint) and not departures:
            decodable.append(checkpoint)
        else:
            findings.append(
                rules.PACKED_VALUES.error(layout, "The files can't be decoded as planned.", "")
            )
    if decodable:
        findings += compare_with_plan(StreamedModel(source, device), codes, decodable)

    checks: dict[str, list[Finding]] = {name: [] for name in (_CONTRACT, *_CHECK_OF_RULE.values())}
    for finding in rules.summarized(findings):
        checks[_CHECK_OF_RULE.get(finding.rule, _CONTRACT)].append(finding)
    return checks


def _check_formats(checkpoint: StoredCheckpoint, codes: Codes) -> Iterator[Finding]:
    stored = {name: scheme.format for name, (_, scheme) in checkpoint.known.items()}
    for name in codes.plan | stored:
        planned, found = codes.plan.get(name, SOURCE), stored.get(name, SOURCE)
        if (planned if planned == SOURCE else FORMATS[planned].served_as) != found:
            yield rules.LAYERS_QUANTIZED.error(name, f"The plan has {planned}, the files {found}.")
