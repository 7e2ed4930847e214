"""Test an export's correctness and speed on an engine's server, real or emulated."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from torch import Tensor

from quant_pipeline.calibration.codes import Codes
from quant_pipeline.checkpoint.encoded import prequantized_method
from quant_pipeline.engines.contract import scheme_in
from quant_pipeline.engines.engine import SERVERS
from quant_pipeline.engines.serving import is_weight_only
from quant_pipeline.formats import FORMATS, SOURCE
from quant_pipeline.loadtest import correctness, speed
from quant_pipeline.loadtest.adapters import judge_served_adapters
from quant_pipeline.loadtest.checks import check_agreement, check_distance, check_own_deviation
from quant_pipeline.loadtest.image_question import ask_about_image
from quant_pipeline.loadtest.inputs import EngineTestSetup
from quant_pipeline.loadtest.simulation import Simulated, simulate
from quant_pipeline.loadtest.speculation import judge_speculation, speculate
from quant_pipeline.loadtest.tool_calls import ToolProbe, judge_served_calls
from quant_pipeline.loadtest.verdict import join
from quant_pipeline.process.progress import track
from quant_pipeline.runtime.layer import Overlay, Overlays
from quant_pipeline.schema import rules
from quant_pipeline.schema.facts import EngineFacts
from quant_pipeline.schema.findings import Finding, Outcome
from quant_pipeline.serving.launcher import Installation
from quant_pipeline.serving.logs import (
    EngineFailure,
    emulation_gap,
    explain_failure,
    find_misreadings,
    read_log,
    rejected_argument,
    weight_only_notice,
)
from quant_pipeline.serving.runner import RunningServer
from quant_pipeline.serving.selection import emulation_obstacle
from quant_pipeline.serving.server import DRAFT_SCORES, ServerUnderTest


def try_server(
    installed: Installation, setup: EngineTestSetup, layout: str, checkpoint: Path
) -> Outcome:
    """Run the engine test. The verdict in its facts holds only if none of its checks fails."""
    if obstacle := emulation_obstacle(installed, setup.model.source_bytes):
        return _not_run(rules.ENGINE_NOT_RUN.unchecked(installed.engine, *obstacle))
    server = ServerUnderTest(
        installed,
        setup.request,
        setup.devices,
        setup.out,
        setup.rehearsal,
        unload=setup.model.unload,
        adapters=setup.adapters if SERVERS[installed.engine].choose_adapter else (),
    )
    if server.drafts_with_mtp and server.emulated and server.name not in DRAFT_SCORES:
        message = f"The emulation has no speculative decoding, so {server.name} did not run."
        fix = f"Load-test it with {server.name} on a GPU, or without that --engine-arg."
        return _not_run(rules.ENGINE_NOT_RUN.unchecked(server.name, message, fix))
    facts: EngineFacts = {
        "verdict": "emulated" if server.emulated else "ran",
        "version": installed.version,
        "evidence": installed.evidence(setup.device),
    }
    tokens = correctness.scored_prompts(setup.held_out, server.emulated)
    tools = ToolProbe.of(setup, server.emulated)
    try:
        with server.serving(checkpoint) as running:
            scores = server.score(running, checkpoint, tokens)
            choices = _greedy_choices(server, running, setup, checkpoint)
            image_outcome = ask_about_image(server, running, setup, checkpoint)
            calls = tools.ask_server(running, checkpoint) if tools else []
            levels = speed.measure(server, running, setup, checkpoint)
            unrounded = server.score_unrounded(running, checkpoint, tokens)
            speculated = speculate(server, running, setup, checkpoint)
            adapted = server.score_adapters(running, checkpoint, tokens)
        # The server has stopped by now, so its GPUs are free for the probe and the simulation.
        scores = server.probe(checkpoint, tokens) if scores is None else scores
    except EngineFailure as failure:
        if setup.request.deployment.engine_words(server.name):
            return _without_arguments(installed, setup, layout, checkpoint, failure)
        return join([Outcome(facts), _crashed(server, setup, tokens, failure)])

    def overlays(index: int) -> Overlay:
        return setup.codes.overlay(
            index, lambda format: server.rounds(layout, scheme_in(layout, format))
        )

    if scores is None:
        agreement = correctness.compare_greedy_choices(setup, overlays, choices)
        agrees = {"agrees_with_reference": check_agreement(server.name, agreement)}
        judged = Outcome({"server_agreement": asdict(agreement)}, agrees)
    else:
        judged = _judge_scores(server, setup, overlays, tokens, scores, unrounded)
    exact_inputs = partial(
        _without_activation_quantization, setup.codes, keep_cache=server.emulated
    )
    if speculated:
        noise = judged.facts.get("unrounded_agreement", {}).get("distance_limit", 0)
        drafts = judge_speculation(
            server.name, speculated, setup, checkpoint, tokens, exact_inputs, noise
        )
        judged = join([judged, drafts])
    log_outcome = _judge_log(server, setup, layout)
    return join(
        [
            Outcome(facts),
            judged,
            judge_served_adapters(server, setup, overlays, exact_inputs, tokens, adapted),
            log_outcome,
            image_outcome,
            judge_served_calls(server, tools, calls) if tools else Outcome(),
            speed.judge_speed(server, setup, levels),
        ]
    )


def _without_arguments(
    installed: Installation,
    setup: EngineTestSetup,
    layout: str,
    checkpoint: Path,
    failure: EngineFailure,
) -> Outcome:
    """Find out whether --engine-arg caused a failure, by testing again without it.

    An argument such as a reasoning parser may need the real tokenizer. A twin therefore fails only
    for arguments that the engine rejects outright.
    """
    name, rejection = installed.engine, rejected_argument(failure.log)
    if installed.emulated and not rejection and (gap := emulation_gap(name, failure)):
        return _not_run(gap)
    if not rejection:
        (logs := setup.out / "without-engine-arg").mkdir(exist_ok=True)
        request = setup.request.model_copy(update={"engine_arg": []})
        plain = try_server(installed, replace(setup, request=request, out=logs), layout, checkpoint)
        if setup.rehearsal or not plain.passed or plain.facts["verdict"] == "contract":
            return plain
    cause = f'It says: "{rejection}"' if rejection else explain_failure(name, failure).message
    finding = rules.ENGINE_ARGUMENTS.error(name, f"{name} can't serve with --engine-arg. {cause}")
    return Outcome({"verdict": "failed"}, {"generates_with_default_options": [finding]})


def _greedy_choices(
    server: ServerUnderTest, running: RunningServer, setup: EngineTestSetup, folder: Path
) -> list[str]:
    """Return a server's next token after each prompt, if it gives no log probabilities."""
    if server.gives_log_probabilities:
        return []
    body = {"model": str(folder.absolute()), "max_tokens": 1, "temperature": 0}
    with running.expecting_usual_answers():
        return [
            running.post("/v1/completions", body | {"prompt": text})["choices"][0]["text"]
            for text in track(correctness.greedy_prompts(setup), f"Asking {server.name}")
        ]


def _judge_scores(
    server: ServerUnderTest,
    setup: EngineTestSetup,
    overlays: Overlays,
    tokens: Tensor,
    scores: Tensor,
    unrounded_scores: Tensor | None,
) -> Outcome:
    """Compare a server's log probabilities with simulated ones.

    If they disagree, the unquantized source is served too, to tell whether the engine or the export
    is at fault.
    """
    exact_inputs = partial(
        _without_activation_quantization, setup.codes, keep_cache=server.emulated
    )
    original, calibrated, unrounded = simulate(setup.model, tokens, None, overlays, exact_inputs)
    limit = correctness.distance_from(calibrated, scores, server.emulated, unrounded).distance_limit
    agreement = correctness.compare_log_probabilities(original, calibrated, scores, limit)
    facts: EngineFacts = {"server_agreement": asdict(agreement)}
    findings = check_agreement(server.name, agreement)
    if unrounded_scores is not None:
        distance = correctness.distance_from(unrounded, unrounded_scores, emulated=True)
        facts["unrounded_agreement"] = asdict(distance)
        findings += check_distance(server.name, distance, "With activation quantization off")
    judged = Outcome(facts, {"agrees_with_reference": findings})
    # On an emulation, agreement without activation quantization already vouches for the engine's
    # model code. A GPU can't turn that off, so the rehearsal also serves the unquantized twin.
    if not findings and (server.emulated or not setup.rehearsal):
        return judged
    # A server would quantize a pre-quantized source's activations, and our reference doesn't.
    if prequantized_method(setup.source):
        return judged
    try:
        originals = _compare_originals(server, setup, tokens, original)
    except EngineFailure:  # The original may not fit in memory although the export does.
        return judged
    return join([Outcome(facts), originals]) if originals.findings else join([judged, originals])


def _without_activation_quantization(codes: Codes, index: int, keep_cache: bool) -> Overlay:
    overlay = codes.overlay(index, lambda _: None)
    return overlay if keep_cache else replace(overlay, cache_scales={})


def _compare_originals(
    server: ServerUnderTest, setup: EngineTestSetup, tokens: Tensor, simulated: Simulated
) -> Outcome:
    served = server.score_original(setup.source, tokens)
    distance = correctness.distance_from(simulated, served, server.emulated)
    findings = check_own_deviation(server.name, distance, server.proves_deviations)
    if findings and not server.proves_deviations:
        return join([_not_run(findings[0]), Outcome({"unverified": findings[0].message})])
    return Outcome({"original_agreement": asdict(distance)}, {"agrees_with_reference": findings})


def _crashed(
    server: ServerUnderTest, setup: EngineTestSetup, tokens: Tensor, failure: EngineFailure
) -> Outcome:
    """Explain a crash. It isn't blamed on the export if the emulation or the twin caused it."""
    if server.emulated and (gap := emulation_gap(server.name, failure)):
        return _not_run(gap)
    crash = explain_failure(server.name, failure)
    if (server.emulated or setup.rehearsal) and crash.rule == rules.FIRST_FORWARD.id:
        try:
            server.score_original(setup.source, tokens)
        except EngineFailure:
            what = "a twin of this model" if setup.rehearsal else "this model, emulated"
            message = f"{server.name} can't serve {what}, even unquantized. {crash.message}"
            fix = f"Serve the original with {server.name} on a GPU before you rely on it."
            reason = rules.ENGINE_NOT_RUN.unchecked(server.name, message, fix)
            return join([_not_run(reason), Outcome({"crashed": True})])
    return Outcome({}, {"generates_with_default_options": [crash]})


def _not_run(reason: Finding) -> Outcome:
    facts: EngineFacts = {"verdict": "contract", "how_to_run": f"{reason.message} {reason.fix}"}
    return Outcome(facts, {"generates_with_default_options": [reason]})


def _judge_log(server: ServerUnderTest, setup: EngineTestSetup, layout: str) -> Outcome:
    """Check the server's log for misread tensors, and for a fallback to weight-only kernels."""
    log = read_log(server.log())
    misread = find_misreadings(server.name, log, _has_unit_cache_scale(setup.codes))
    checks = {"loads_every_tensor": misread}
    if server.emulated or not (evidence := _weight_only_sign(server.name, setup, layout, log)):
        return Outcome({}, checks)
    message = f"This GPU ran a weight-only kernel, so activations are untested: {evidence}"
    checks["agrees_with_reference"] = [rules.ENGINE_FORMAT.info(server.name, message)]
    return Outcome({"weight_only": True}, checks)


def _has_unit_cache_scale(codes: Codes) -> bool:
    layers = map(codes.cache_scales, range(codes.layer_count if codes.spec.kv_cache else 0))
    return any(k == v == 1 for layer in layers for k, v in layer.values())


def _weight_only_sign(engine: str, setup: EngineTestSetup, layout: str, log: str) -> str | None:
    """Return evidence that the GPU ran a weight-only kernel, from the log or the contract.

    The contract is needed because some fallbacks are silent, such as vLLM's for mxfp4.
    """
    if notice := weight_only_notice(log):
        return f'"{notice}"'
    if gpu := setup.compute_capability:
        for name in sorted(set(setup.codes.plan.values()) - {SOURCE}):
            if is_weight_only(engine, layout, scheme_in(layout, FORMATS[name]), gpu):
                return (
                    f"{engine} has only weight-only kernels for {name} on compute capability {gpu}."
                )
    return None
