"""Have an engine's own loader judge a checkpoint on the CPU, for the verdict `loaded`."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from quant_pipeline.engines.engine import SERVERS, parse_engine
from quant_pipeline.engines.serving import scheme_obstacle
from quant_pipeline.inspector.numbers.reader import DecodedLinear, read_linear
from quant_pipeline.inspector.stored import StoredCheckpoint
from quant_pipeline.schema import rules
from quant_pipeline.schema.facts import EngineFacts, Evidence
from quant_pipeline.schema.findings import Finding, Outcome, passed
from quant_pipeline.schema.request import Options
from quant_pipeline.serving.launcher import Installation
from quant_pipeline.serving.loader_probe import Fault, LoaderReport, Sample, ask_loader
from quant_pipeline.serving.logs import EngineFailure, explain_failure

FAULT_RULES = {
    "unfilled": rules.WEIGHTS_KEPT,
    "unused": rules.SCALES_CONSUMED,
    "misread": rules.TENSORS_MATCH_SCHEME,
}
# An engine may keep a float32 scale in bfloat16.
TOLERANCE = 2**-7
NO_KERNELS = "none, as only its loader ran"
FIX = (
    "Quantize again with another format or --tp, or with this layer left out by --layer. Or serve "
    "the checkpoint on another engine."
)
UNFILLED_FIX = (
    "If the files lack this tensor or misname it, export again. Otherwise, quantize with another "
    "format or --tp, or serve the checkpoint on another engine."
)


def try_loader(
    installed: Installation,
    options: Options,
    checkpoint: Path,
    out: Path,
    *,
    twin: Path | None = None,
    decodable: bool = True,
) -> Outcome:
    """Return the verdict `loaded` or `failed`, or `contract` if the loader could not judge.

    `twin` is the source of the checkpoint, if that is a twin. `decodable` says whether our own
    reader can dequantize the checkpoint.
    """
    name, stored = installed.engine, StoredCheckpoint(checkpoint)
    findings: list[Finding] = []
    for gpu in _gpus(name, options, stored if decodable else None):
        on_gpu = options.model_copy(update={"gpu": gpu})
        report = ask_loader(installed, on_gpu, checkpoint, out / f"{name}-loader.log")
        if report.skipped:
            return _not_judged(name, report.skipped)
        if (
            twin
            and report.faults
            and (shared := _shared_fault(installed, on_gpu, twin, out, report))
        ):
            # Shrinking the model may have caused this, so the real export will decide.
            return _not_judged(name, f"It fails even on the unquantized twin. {shared.message}")
        loader = f"{name}'s own loader" + (f", acting as on {gpu}," if gpu else "")
        findings += [_explain(loader, fault) for fault in report.faults]
        if decodable and passed(findings):
            findings += _compare(loader, report.samples, stored)
        findings += [rules.ENGINE_NOT_RUN.unchecked(name, doubt) for doubt in report.doubts]
        if not passed(findings):
            break
    evidence: Evidence = {"release": installed.version, "device": "cpu", "kernels": NO_KERNELS}
    facts: EngineFacts = {
        "verdict": "loaded" if passed(findings) else "failed",
        "version": installed.version,
        "evidence": evidence,
    }
    if doubts := [finding.message for finding in findings if finding.severity == "unchecked"]:
        facts["unverified"] = " ".join(dict.fromkeys(doubts))
    return Outcome(facts, {"loads_every_tensor": rules.summarized(findings)})


def _gpus(name: str, options: Options, stored: StoredCheckpoint | None) -> Sequence[str | None]:
    """Return the GPUs whose branches of the loader the checkpoint must pass."""
    gpus = SERVERS[name].loader_gpus
    if options.gpu or not gpus:
        return [options.gpu]
    if stored is None:
        return gpus[:1]
    engine, layout = parse_engine(name), stored.declared.layout
    schemes = {scheme for _, scheme in stored.known.values()}
    return [gpu for gpu in gpus if not scheme_obstacle(engine, layout, schemes, gpu)] or gpus[:1]


def _not_judged(engine: str, reason: str) -> Outcome:
    # The reason may quote the engine's log, so it stays out of the fact, which is published.
    doubt = f"{engine}'s loader could not judge the checkpoint."
    finding = rules.ENGINE_NOT_RUN.unchecked(engine, f"{doubt} {reason}", "Load-test it on a GPU.")
    return Outcome({"verdict": "contract", "unverified": doubt}, {"loads_every_tensor": [finding]})


def _shared_fault(
    installed: Installation, options: Options, twin: Path, out: Path, report: LoaderReport
) -> Fault | None:
    """Return one of the report's faults, if the unquantized twin has all of them too."""
    plain = options.model_copy(update={"kv_cache": None})
    original = ask_loader(
        installed, plain, twin, out / f"{installed.engine}-loader-unquantized.log"
    )
    known = {(fault.kind, fault.subject) for fault in original.faults}
    is_shared = all((fault.kind, fault.subject) in known for fault in report.faults)
    return original.faults[0] if is_shared else None


def _explain(loader: str, fault: Fault) -> Finding:
    rule = FAULT_RULES.get(fault.kind)
    if rule is None:
        rule = rules.RULES[explain_failure(loader, EngineFailure(fault.message, "")).rule]
        rule = rules.ENGINE_ARCHITECTURE if rule is rules.FIRST_FORWARD else rule
    fix = UNFILLED_FIX if fault.kind == "unfilled" else FIX
    return rule.error(fault.subject, f"{loader} read the files. {fault.message}", fix)


def _compare(loader: str, samples: list[Sample], stored: StoredCheckpoint) -> Iterator[Finding]:
    """Compare the weights and input scales that the engine holds with our reader's."""
    for tensor, of_tensor in groupby(sorted(samples, key=_tensor), _tensor):
        if (name := tensor.rpartition(".")[0]) not in stored.known:
            continue
        linear = read_linear(stored, name)
        rows, columns = stored.headers[tensor].shape
        packing = len(linear.weight) // rows, linear.weight.shape[1] // columns
        differences = (_difference(linear, packing, sample) for sample in of_tensor)
        if difference := next(filter(None, differences), None):
            yield rules.PACKED_VALUES.error(name, f"{loader} {difference}.", FIX)


def _tensor(sample: Sample) -> str:
    return sample.tensor


def _difference(linear: DecodedLinear, packing: tuple[int, int], sample: Sample) -> str | None:
    row, column = (index * codes for index, codes in zip(sample.index, packing, strict=True))
    weight = linear.weight[row, column].item()
    if not math.isclose(sample.weight, weight, rel_tol=TOLERANCE):
        return (
            f"holds {sample.weight:.4g} in row {row} and column {column} of this layer, where the "
            f"files mean {weight:.4g}"
        )
    if sample.input_scale is None or linear.input_scale is None:
        return None
    # Engines share the largest input scale among the layers that one kernel computes.
    if sample.input_scale < (scale := linear.input_scale.item()) * (1 - TOLERANCE):
        return f"holds the input scale {sample.input_scale:.4g}, where the files mean {scale:.4g}"
    return None
