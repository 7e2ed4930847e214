"""Serve an export with a real engine: is it right, and how fast is it?"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, cast

import torch

from quant_pipeline import rules
from quant_pipeline.calibration.codes import Codes
from quant_pipeline.engines.contract import scheme_in
from quant_pipeline.engines.engine import SERVERS
from quant_pipeline.engines.server import Launch
from quant_pipeline.engines.serving import is_weight_only
from quant_pipeline.facts import EngineFacts
from quant_pipeline.findings import Outcome
from quant_pipeline.formats import FORMATS, SOURCE
from quant_pipeline.loadtest import correctness
from quant_pipeline.loadtest.checks import check_agreement, check_load
from quant_pipeline.loadtest.launch import Launcher, installed_version
from quant_pipeline.loadtest.load_client import LoadFigures, measure_load
from quant_pipeline.loadtest.logs import (
    EngineFailure,
    explain_failure,
    find_misreadings,
    logged_errors,
    read_log,
    weight_only_notice,
)
from quant_pipeline.loadtest.runner import RunningServer, run_probe, run_server
from quant_pipeline.loadtest.trial_setup import TrialSetup
from quant_pipeline.models.layer import Overlays
from quant_pipeline.progress import track

logger = logging.getLogger(__name__)

CONTEXT = 1024
QUIET = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    answer_tokens: int
    # Each level sends this many requests for each concurrent one, and never fewer than `least`.
    rounds: int
    least: int


WORKLOADS = {"cpu": Workload(32, 8, rounds=1, least=4), "cuda": Workload(256, 128, 4, 16)}


def try_server(
    engine: str,
    launcher: Launcher,
    setup: TrialSetup,
    layout: str,
    checkpoint: Path,
    plan: Overlays,
) -> Outcome:
    facts: EngineFacts = {"version": installed_version(engine, launcher)}
    log = setup.out / f"{engine}-server.log"
    try:
        with _serving(engine, launcher, setup, checkpoint, log) as running:
            model = str(checkpoint.absolute())
            answers = _ask(engine, running, setup, model)
            levels = _measure(engine, running, setup, model)
        # The server has gone by now, and left its GPUs to the probe and the reference.
        if probe := SERVERS[engine].probe:
            words = probe(_launch(setup, checkpoint), correctness.scored_prompts(setup).tolist())
            command = launcher.command(words, _variables(engine, setup))
            answers = run_probe(command, setup.out / f"{engine}-probe.log")
        if probe or SERVERS[engine].score_prompt:
            _require_scores(answers, setup)
            agreement = correctness.compare_log_probabilities(setup, plan, answers)
        else:
            agreement = correctness.compare_greedy_choices(setup, plan, answers)
    except EngineFailure as failure:
        crash = [explain_failure(engine, failure)]
        return Outcome(facts, {"generates_with_default_options": crash})
    facts |= {"server_agreement": asdict(agreement), "load": [asdict(level) for level in levels]}
    said = read_log(log)
    checks = {
        "loads_every_tensor": find_misreadings(engine, said, _has_unit_cache_scale(setup.codes)),
        "agrees_with_reference": check_agreement(engine, agreement),
        "serves_under_load": check_load(engine, setup.request, levels),
    }
    if levels[-1].errors and logged_errors(said):
        what = f"it broke at {levels[-1].concurrency} concurrent requests"
        checks["serves_under_load"].append(explain_failure(engine, EngineFailure(what, said)))
    if evidence := _weight_only_evidence(engine, setup, layout, said):
        facts["weight_only"] = True
        message = f"This GPU ran a weight-only kernel, so activations are untested: {evidence}"
        checks["agrees_with_reference"].append(rules.ENGINE_FORMAT.info(engine, message))
    if setup.request.compare_original:
        comparison = _compare_original(engine, launcher, setup, levels)
        facts |= cast(EngineFacts, comparison.facts)
        checks["serves_under_load"] += comparison.findings
    return Outcome(facts, checks)


def _has_unit_cache_scale(codes: Codes) -> bool:
    layers = map(codes.layer, range(codes.layer_count if codes.recipe.kv_cache else 0))
    return any(k == v == 1 for layer in layers for k, v in layer.cache_scales.values())


def _weight_only_evidence(engine: str, setup: TrialSetup, layout: str, log: str) -> str | None:
    """Some fallbacks are silent, such as vLLM's for mxfp4, so the contract is asked too."""
    if notice := weight_only_notice(log):
        return f'"{notice}"'
    if gpu := setup.compute_capability:
        for name in sorted(set(setup.codes.plan.values()) - {SOURCE}):
            if is_weight_only(engine, layout, scheme_in(layout, FORMATS[name]), gpu):
                return f"{engine} has no other for {name} on compute capability {gpu}."
    return None


@contextmanager
def _serving(
    engine: str, launcher: Launcher, setup: TrialSetup, checkpoint: Path, log: Path
) -> Iterator[RunningServer]:
    server, launch = SERVERS[engine], _launch(setup, checkpoint)
    words = [*server.serve(launch.checkpoint, launch.options), *server.test_flags(launch)]
    if setup.device_kind == "cuda":
        torch.cuda.empty_cache()
    logger.info("Starting %s. Its log is %s", engine, log)
    with run_server(launcher.command(words, _variables(engine, setup)), log) as running:
        yield running


def _launch(setup: TrialSetup, checkpoint: Path) -> Launch:
    config = setup.model.skeleton.config.get_text_config()
    context = min(CONTEXT, getattr(config, "max_position_embeddings", CONTEXT))
    return Launch(str(checkpoint.absolute()), setup.request, setup.device, context)


def _variables(engine: str, setup: TrialSetup) -> dict[str, str]:
    variables = QUIET | SERVERS[engine].variables
    if setup.device_kind == "cpu":
        return variables
    leased = [torch.device(device).index or 0 for device in setup.devices]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [visible.split(",")[index] if visible else str(index) for index in leased]
    return variables | {"CUDA_VISIBLE_DEVICES": ",".join(names), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def _ask(engine: str, running: RunningServer, setup: TrialSetup, model: str) -> list[Any]:
    """The server's prompt log probabilities if it has them, else its greedy choices."""
    server = SERVERS[engine]
    try:
        if server.probe:
            return []
        if server.score_prompt:
            prompts = correctness.scored_prompts(setup).tolist()
            return [server.score_prompt(running.post, model, tokens) for tokens in prompts]
        body = {"model": model, "max_tokens": 1, "temperature": 0}
        return [
            running.post("/v1/completions", body | {"prompt": text})["choices"][0]["text"]
            for text in track(correctness.greedy_prompts(setup), f"Asking {engine}")
        ]
    except (LookupError, TypeError, ValueError) as error:
        raise running.failure(f"its answer was not in the expected form ({error!r})") from None


def _require_scores(scores: Any, setup: TrialSetup) -> None:
    count, length = correctness.scored_prompts(setup).shape
    try:
        torch.tensor(scores, dtype=torch.float32).reshape(count, length - 1)
    except (TypeError, ValueError, RuntimeError):
        raise EngineFailure("it gave no log probability for some prompt tokens", "") from None


def _measure(
    engine: str, running: RunningServer, setup: TrialSetup, model: str
) -> list[LoadFigures]:
    workload = WORKLOADS[setup.device_kind]
    # The first round only warms the engine up, since first requests often compile kernels.
    rounds = [(1, 1)] + [
        (level, max(workload.least, workload.rounds * level)) for level in setup.request.concurrency
    ]
    texts = correctness.prompt_texts(setup, sum(n for _, n in rounds), workload.prompt_tokens)
    body = {"model": model, "max_tokens": workload.answer_tokens, "temperature": 0}
    body |= SERVERS[engine].stream_fields
    levels = []
    for concurrency, count in track(rounds, f"Loading {engine}"):
        bodies = [body | {"prompt": next(texts)} for _ in range(count)]
        levels.append(measure_load(running.port, bodies, concurrency))
        if levels[-1].errors:
            break
    if levels[0].errors:
        raise running.failure(f"its first streamed request failed ({levels[0].first_error})")
    return levels[1:]


def _compare_original(
    engine: str, launcher: Launcher, setup: TrialSetup, levels: list[LoadFigures]
) -> Outcome:
    """The original may well not fit where the export does, which is no fault of the export."""
    log = setup.out / f"{engine}-server-original.log"
    try:
        with _serving(engine, launcher, setup, setup.source, log) as running:
            original = _measure(engine, running, setup, str(setup.source.absolute()))
            if original[-1].errors:
                raise running.failure(f"a request failed ({original[-1].first_error})")
    except EngineFailure as failure:
        message = f"The original was not measured. {explain_failure(engine, failure).message}"
        return Outcome({}, {"original": [rules.LOAD_ERRORS.warning(engine, message)]})
    ours, theirs = (max(level.tokens_per_second for level in run) for run in (levels, original))
    speed_up = round(ours / theirs, 2) if theirs else None
    return Outcome({"original_load": [asdict(level) for level in original], "speed_up": speed_up})
