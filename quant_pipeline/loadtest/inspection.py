"""For `check --deep`, serve any checkpoint and compare the engine with our own reader."""

import math
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from quant_pipeline.engines.engine import Engine
from quant_pipeline.errors import Refusal
from quant_pipeline.fs.home import log_folder
from quant_pipeline.inspector.numbers.deep import PROBE_LENGTH
from quant_pipeline.inspector.numbers.simulation import (
    as_unquantized,
    layer_overlay,
    probe_tokens,
    read_layer,
)
from quant_pipeline.inspector.stored import StoredCheckpoint
from quant_pipeline.loadtest.checks import check_distance, check_own_deviation
from quant_pipeline.loadtest.correctness import distance_from
from quant_pipeline.loadtest.on_loader import try_loader
from quant_pipeline.loadtest.simulation import simulate
from quant_pipeline.runtime.layer import Overlay
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.schema import rules
from quant_pipeline.schema.deployment import Deployment
from quant_pipeline.schema.findings import Finding, Outcome, Served, passed
from quant_pipeline.schema.request import Options
from quant_pipeline.serving.launcher import configured_launchers, find_installation
from quant_pipeline.serving.logs import (
    READ_THE_LOG,
    EngineFailure,
    emulation_gap,
    explain_failure,
    find_misreadings,
    read_log,
)
from quant_pipeline.serving.selection import emulation_obstacle, how_to_run, refuse_other_version
from quant_pipeline.serving.server import ServerUnderTest

# The number of 4-bit weights packed into one element of each storage dtype.
WEIGHTS_PER_ELEMENT = {"U8": 2, "I32": 8}


def serve_and_compare(
    checkpoint: StoredCheckpoint,
    engine: Engine,
    source: Path | None,
    decoded: bool,
    deployment: Deployment,
) -> list[Finding]:
    """Return the findings from serving a checkpoint. `decoded` says if our reader can run it."""
    try:
        if not (launcher := configured_launchers({}).get(engine.name)):
            how = how_to_run(engine, or_emulate=True)
            return [rules.ENGINE_NOT_RUN.info(engine.name, "Only its rules were applied.", how)]
        installed = find_installation(engine.name, launcher)
        refuse_other_version(engine, installed.version)
    except Refusal as refusal:  # Keep the findings that the file checks have already made.
        return [rules.ENGINE_NOT_RUN.unchecked(engine.name, refusal.cause, refusal.fix)]
    options = Options(kv_cache="fp8" if decoded and checkpoint.declared.kv_cache == "fp8" else None)
    logs = Path(tempfile.mkdtemp(prefix="check-", dir=log_folder()))
    server = ServerUnderTest(installed, options, ("cpu",), logs, text_only=True)
    loader = Outcome()
    if installed.has_loader_probe:
        sharded = options.model_copy(update=asdict(deployment))
        loader = try_loader(installed, sharded, checkpoint.folder, logs, decodable=decoded)
    findings = loader.findings
    if loader.passed and installed.serves_twins:
        findings += _serve(server, checkpoint, source, decoded)
    elif not installed.has_loader_probe:
        findings.append(rules.ENGINE_NOT_RUN.info(engine.name, "Only its rules were applied."))
    has_verdict = any(isinstance(finding, Served) for finding in findings)
    if loader.facts.get("verdict") == "loaded" and passed(findings) and not has_verdict:
        message = f"Its own loader, of version {installed.version}, found no fault (`loaded`)."
        rule, evidence = rules.SCALES_CONSUMED.id, loader.facts["evidence"]
        findings.append(Served(rule, "info", engine.name, message, "", "loaded", evidence))
    if all(finding.severity == "info" for finding in findings):
        shutil.rmtree(logs)
        return findings
    where = f"The engine's log is in {logs}."
    return [replace(f, fix=f"{f.fix.replace(READ_THE_LOG, '')} {where}".strip()) for f in findings]


def _serve(
    server: ServerUnderTest, checkpoint: StoredCheckpoint, source: Path | None, decoded: bool
) -> list[Finding]:
    sizes = (
        math.prod(info.shape) * WEIGHTS_PER_ELEMENT.get(info.dtype, 1)
        for info in checkpoint.headers.values()
    )
    if obstacle := emulation_obstacle(server.installed, torch.bfloat16.itemsize * sum(sizes)):
        return [rules.ENGINE_NOT_RUN.unchecked(server.name, *obstacle)]
    try:
        return list(_compare(server, checkpoint, source) if decoded else _load(server, checkpoint))
    except EngineFailure as failure:
        return [_explain(server, failure)]


def _load(server: ServerUnderTest, checkpoint: StoredCheckpoint) -> Iterator[Finding]:
    with server.serving(checkpoint.folder) as running:
        server.score(running, checkpoint.folder, torch.arange(32)[None])
    message = "It loaded the files and ran them, but we can't decode them to compare its answers."
    yield rules.ANSWERS_AGREE.unchecked(server.name, message)


def _compare(
    server: ServerUnderTest, checkpoint: StoredCheckpoint, source: Path | None
) -> Iterator[Finding]:
    model = StreamedModel(folder := checkpoint.folder, "cpu", as_unquantized(checkpoint))
    tokens = probe_tokens(model, PROBE_LENGTH)
    with server.serving(folder) as running:
        scores = server.score(running, folder, tokens)
        unrounded_scores = server.score_unrounded(running, folder, tokens)
    assert scores is not None
    variants = (
        partial(_overlay, server, checkpoint, quantize_activations)
        for quantize_activations in (True, False)
    )
    quantized, unrounded = simulate(model, tokens, *variants)
    distance = distance_from(quantized, scores, server.emulated, unrounded)
    findings = check_distance(server.name, distance, "As served")
    if not findings and unrounded_scores is not None:
        exact = distance_from(unrounded, unrounded_scores, emulated=True)
        findings = check_distance(server.name, exact, "With activation quantization off")
    if findings and source:
        findings = _own_deviation(server, source, tokens) or findings
    elif findings:
        fix = "Add --source, which shows whether the files or the engine itself are at fault."
        findings = [replace(finding, fix=fix) for finding in findings]
    # Only the file checks can tell a KV cache scale of 1 from a missing one, so don't judge it
    # here.
    findings += find_misreadings(server.name, read_log(server.log()), has_unit_cache_scale=True)
    yield from findings
    if not findings:
        verdict = "emulated" if server.emulated else "ran"
        evidence = server.installed.evidence("cpu")
        message = (
            f"It reads the files as we do (`{verdict}`): its answers are {distance.distance:.3g} "
            f"nats from ours, with a limit of {distance.distance_limit:.3g}. "
            "Version {release}; device: {device}; kernels: {kernels}.".format(**evidence)
        )
        yield Served(rules.ANSWERS_AGREE.id, "info", server.name, message, "", verdict, evidence)


def _overlay(
    server: ServerUnderTest, checkpoint: StoredCheckpoint, quantize_activations: bool, index: int
) -> Overlay:
    linears = read_layer(checkpoint, index, "cpu")
    for name, linear in linears.items():
        layout = checkpoint.declared.layout
        inputs = server.rounds(layout, linear.scheme) if quantize_activations else None
        linears[name] = replace(linear, scheme=replace(linear.scheme, inputs=inputs))
    overlay = layer_overlay(checkpoint, index, linears)
    return overlay if quantize_activations or server.emulated else replace(overlay, cache_scales={})


def _own_deviation(server: ServerUnderTest, source: Path, tokens: Tensor) -> list[Finding]:
    """Check whether the engine differs from our reference on the unquantized source too."""
    try:
        served = server.score_original(source, tokens)
    except EngineFailure:
        return []
    (simulated,) = simulate(StreamedModel(source, "cpu"), tokens, None)
    distance = distance_from(simulated, served, server.emulated)
    return check_own_deviation(server.name, distance, server.proves_deviations)


def _explain(server: ServerUnderTest, failure: EngineFailure) -> Finding:
    """Explain a crash, blaming an emulated checkpoint only for a known rule or a loader error.

    Running out of resources is never blamed on the checkpoint.
    """
    if server.emulated and (gap := emulation_gap(server.name, failure)):
        return gap
    crash = explain_failure(server.name, failure)
    unexplained = crash.rule == rules.FIRST_FORWARD.id and "load_weights" not in failure.log
    if crash.rule == rules.RESOURCES.id or (server.emulated and unexplained):
        return rules.ENGINE_NOT_RUN.unchecked(server.name, crash.message)
    return crash
