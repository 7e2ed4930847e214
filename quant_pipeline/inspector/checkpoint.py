"""`quant-pipeline check`: apply the rules to a checkpoint from any tool."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from quant_pipeline.checkpoint.encoded import plain_headers, refuse_undecodable
from quant_pipeline.checkpoint.source_files import refuse_adapter
from quant_pipeline.engines.doubts import stray_doubts, stray_tensors, unread_rules
from quant_pipeline.engines.engine import SERVERS, Engine, parse_engine
from quant_pipeline.engines.gpus import parse_gpu
from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.inspector.files.all_rules import check_files, compare_files, is_decodable
from quant_pipeline.inspector.files.engine_contract import check_limits
from quant_pipeline.inspector.files.reconcile import (
    check_against_class,
    check_index,
    needs_its_class,
)
from quant_pipeline.inspector.guard import guarded
from quant_pipeline.inspector.layouts.declaration import FLOATS
from quant_pipeline.inspector.locate import open_checkpoint
from quant_pipeline.inspector.stored import (
    LAYOUTS,
    StoredCheckpoint,
    UnreadableConfig,
    decoder_layer,
)
from quant_pipeline.schema import rules
from quant_pipeline.schema.deployment import Deployment
from quant_pipeline.schema.findings import Finding, Served, passed

_ORDER = ("error", "warning", "unchecked", "info")
# The subject of the finding which says that the model was not run.
_NOT_RUN = "weights"
# A function that serves the checkpoint on an engine. Its last arguments are the source's folder,
# whether our own reader was able to run the checkpoint, and the deployment.
Serve = Callable[[StoredCheckpoint, Engine, Path | None, bool, Deployment], list[Finding]]


def check_checkpoint(
    checkpoint: str,
    engines: Sequence[str] = (),
    source: str | None = None,
    tp: int = 1,
    gpu: str | None = None,
    deep: bool = False,
    device: str = "cpu",
    serve: Serve | None = None,
    ep: bool = False,
) -> list[Finding]:
    """Check a checkpoint, and return the findings with the most severe first.

    Without `source` or `deep`, only headers, small files and scales are read.
    """
    targets = [parse_engine(part) for text in engines for part in text.split(",") if part.strip()]
    if tp < 1:
        raise Refusal(f"--tp {tp} is not a valid tensor-parallel size.", "Give 1 or more.")
    if gpu:
        parse_gpu(gpu)
        if not targets:
            raise Refusal("What a GPU can serve depends on the engine.", "Add --engine.")
    deployment = Deployment(tp=tp, ep=ep, gpu=gpu)
    with ExitStack() as stack:
        stored = stack.enter_context(open_checkpoint(checkpoint, weights=deep or bool(source)))
        original = stack.enter_context(open_checkpoint(source, weights=True)) if source else None
        if original:
            refuse_adapter(str(source), original.files.names)
        if original and original.method:
            if original.folder.resolve() == stored.folder.resolve():
                raise Refusal(
                    f"{source} is the quantized checkpoint itself.",
                    "Give --source the original model.",
                )
            refuse_undecodable(str(source), original.config, original.files.names)
            original = StoredCheckpoint(
                original.folder, plain_headers(original.folder), original.files
            )
        findings = guarded(_check_layout, stored)
        understood = not findings
        findings += guarded(check_index, stored)
        if understood:
            findings += check_files(stored, targets, deployment)
            findings += guarded(_check_model, stored, deep or bool(original))
        for engine in targets:
            findings += guarded(check_limits, stored, engine)
        if original:
            findings += compare_files(stored, original, tensors=understood)
        computed = []
        if deep or original:
            computed = guarded(_compute, stored, understood, original, deep, device)
        findings += computed
        if deep and serve and stored.method:
            crashed = any(f.rule == rules.UNEXPECTED_ERROR.id for f in computed)
            decoded = not crashed and not was_not_run(computed)
            folder = original.folder if original else None
            for engine in targets:
                if SERVERS[engine.name].serves_twins or SERVERS[engine.name].loader:
                    findings += guarded(serve, stored, engine, folder, decoded, deployment)
        # The gaps in an engine's rules don't matter once the engine itself has read the files.
        have_run = {finding.subject for finding in findings if isinstance(finding, Served)}
        for engine in targets:
            if engine.name not in have_run:
                findings += guarded(_engine_doubts, stored, engine, understood)
    return sorted(rules.summarized(findings), key=lambda finding: _ORDER.index(finding.severity))


def status(findings: Sequence[Finding]) -> str:
    """Summarize findings as `failed`, `unchecked` or `passed`, in that order of precedence."""
    if not passed(findings):
        return "failed"
    return "unchecked" if any(f.severity == "unchecked" for f in findings) else "passed"


def was_not_run(findings: Sequence[Finding]) -> bool:
    """Return whether --source or --deep was given, but the model could not be run."""
    marks = (rules.FUNCTION_KEPT.id, "unchecked", _NOT_RUN)
    return any((f.rule, f.severity, f.subject) == marks for f in findings)


def _check_layout(stored: StoredCheckpoint) -> Iterator[Finding]:
    """Report a missing, malformed or unknown quantization config. A usable one yields nothing."""
    rule = rules.TENSORS_MATCH_SCHEME
    packed = [
        name
        for name, info in stored.headers.items()
        if name.endswith((".weight", ".weight_packed", ".qweight"))
        and info.dtype not in (*FLOATS, "F64")
    ]
    if stored.method in LAYOUTS:
        try:
            if not stored.declared.schemes and packed:
                yield rule.error(
                    packed[0], "This tensor is quantized, but the config gives it no scheme."
                )
            elif not stored.declared.schemes and not stored.declared.kv_cache:
                yield rule.unchecked("quantization_config", "The config quantizes no weights.")
        except UnreadableConfig as error:
            yield rule.error(
                "quantization_config",
                f"The config does not follow the schema of the {stored.method} layout ({error}).",
            )
    elif stored.method:
        yield rule.unchecked(
            "quantization_config",
            f"The quant_method is {stored.method!r}. Only {', '.join(LAYOUTS)} can be checked.",
        )
    elif packed:
        yield rule.error(
            packed[0], "This tensor is quantized, but there is no quantization config."
        )
    else:
        yield rule.unchecked("config.json", "This model is not quantized.")


def _check_model(stored: StoredCheckpoint, thorough: bool) -> Iterator[Finding]:
    if not stored.unreadable and (thorough or needs_its_class(stored)):
        yield from check_against_class(stored)


def _engine_doubts(stored: StoredCheckpoint, engine: Engine, understood: bool) -> Iterator[Finding]:
    # Without building the model, the only tensors known to be unused are those past its last layer.
    beyond = (n for n in stored.headers if decoder_layer(n) and not stored.is_in_decoder(n))
    yield from stray_doubts(engine, stray_tensors(stored.config, beyond))
    linears = stored.decoder_linears if understood else {}
    quantized = [name for name, linear in linears.items() if linear.is_quantized]
    yield from unread_rules(engine, stored.config, quantized)


def _compute(
    stored: StoredCheckpoint,
    understood: bool,
    original: StoredCheckpoint | None,
    deep: bool,
    device: str,
) -> Iterator[Finding]:
    """Run the checks that dequantize and run the model, or report why that is impossible."""
    reason = "Some of its weights can't be dequantized."
    if understood and is_decodable(stored):
        from quant_pipeline.inspector.numbers.deep import check_numbers

        try:
            yield from check_numbers(stored, original.folder if original else None, deep, device)
            return
        except Unavailable:
            raise
        except Refusal as refusal:
            reason = refusal.cause
    yield rules.FUNCTION_KEPT.unchecked(_NOT_RUN, f"The model was not run. {reason}")
