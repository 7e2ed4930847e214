"""The last stage: measure the export's quality, and try it on every engine that can be run."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from quant_pipeline.calibration.codes import Codes
from quant_pipeline.calibration.rtn import nearest_overlays
from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.data.dataset import load_tokens
from quant_pipeline.data.tokenizer import Tokenizer
from quant_pipeline.engines.contract import MODELOPT
from quant_pipeline.engines.engine import Engine, parse_engine
from quant_pipeline.engines.serving import layout_for
from quant_pipeline.findings import Outcome
from quant_pipeline.loadtest.checks import NO_SERVER, check_quality
from quant_pipeline.loadtest.embedded.capacity import embedded_engine_holds
from quant_pipeline.loadtest.embedded.fresh_process import warm_up
from quant_pipeline.loadtest.embedded.trial import try_embedded
from quant_pipeline.loadtest.launch import Launchers, launcher_for
from quant_pipeline.loadtest.original import Original
from quant_pipeline.loadtest.reference import (
    Overlays,
    Reference,
    Scores,
    score,
    with_fp8_activations,
)
from quant_pipeline.loadtest.server_trial import try_server
from quant_pipeline.loadtest.trial_setup import TrialSetup, source_bytes
from quant_pipeline.loadtest.verdict import give_verdict, join
from quant_pipeline.models.evaluation import run_model
from quant_pipeline.models.streaming import StreamedModel
from quant_pipeline.request import Request


def load_test(
    request: Request,
    source: Path,
    dataset: Path,
    codes: Path,
    checkpoints: dict[str, Path],
    launchers: Launchers,
    out: Path,
    device: str,
    *,
    server_devices: Sequence[str] = (),
    original: Original | None = None,
    rehearsal: bool = False,
) -> Outcome:
    """`server_devices` are all the GPUs leased for --tp.

    A rehearsal starts no server, and sets no limit on quality, which means nothing in a twin.
    """
    model, plan = StreamedModel(source, device), Codes(codes)
    layouts = {
        engine: layout_for(engine, plan.plan.values(), read_config(source), request.gpu)
        for engine in map(parse_engine, request.engine)
    }
    embedded = next((engine for engine in layouts if engine.name == "transformers"), None)
    if embedded and embedded_engine_holds(source_bytes(model), device):
        warm_up()
    else:
        embedded = None
    out.mkdir(parents=True, exist_ok=True)
    tokenizer = Tokenizer(source, request.trust_remote_code).inner
    held_out, devices = load_tokens(dataset, "held_out"), tuple(server_devices) or (device,)
    setup = TrialSetup(request, model, plan, tokenizer, held_out, devices, out, rehearsal)

    reference = Reference.run(model, plan.overlay, held_out, original)
    nearest = None if rehearsal else run_model(model, held_out, nearest_overlays(model, plan))
    trials: dict[Engine, list[Outcome]] = {engine: [] for engine in layouts}
    scores = None
    if embedded:
        trial, scores = try_embedded(setup, checkpoints[layouts[embedded]], reference, nearest)
        trials[embedded].append(trial)
    quality = _judge_quality(request, reference, scores or score(reference, nearest))

    verdicts = {}
    for engine, layout in layouts.items():
        overlays, served = _as_served(setup, reference, layout)
        launcher = launcher_for(engine.name, request, launchers)
        if launcher and not rehearsal:
            trial = try_server(engine.name, launcher, setup, layout, checkpoints[layout], overlays)
            trials[engine].append(trial)
        verdicts[engine.name] = join([served, give_verdict(engine, setup, trials[engine])])
    facts = quality.facts | {"engines": {name: one.facts for name, one in verdicts.items()}}
    has_server = any(launcher_for(engine.name, request, launchers) for engine in layouts)
    unserved = Outcome({}, {"serves_under_load": [] if has_server or rehearsal else [NO_SERVER]})
    return Outcome(facts, join([quality, *verdicts.values(), unserved]).checks)


def _judge_quality(request: Request, reference: Reference, scores: Scores) -> Outcome:
    quality = scores.engine or scores.planned
    facts = {
        "quality": asdict(quality),
        "quality_from": "transformers" if scores.engine else "simulation",
        "simulated_kl": scores.planned.kl,
        "nearest_kl": scores.nearest.kl if scores.nearest else None,
        "layer_error": reference.layer_error,
    }
    findings = check_quality(request, quality.kl, scores.nearest.kl) if scores.nearest else []
    return Outcome(facts, {"within_quality_limit": findings})


def _as_served(setup: TrialSetup, reference: Reference, layout: str) -> tuple[Overlays, Outcome]:
    """What an engine computes from this layout. If not the plan, it has a quality of its own."""
    if layout != MODELOPT or "mxfp4" not in setup.codes.plan.values() or setup.rehearsal:
        return setup.codes.overlay, Outcome({"layout": layout})
    overlays = partial(with_fp8_activations, setup.codes)
    states = run_model(setup.model, setup.held_out, overlays)
    quality = score(replace(reference, planned=states)).planned
    return overlays, Outcome({"layout": layout, "activations": "fp8", "quality": asdict(quality)})
