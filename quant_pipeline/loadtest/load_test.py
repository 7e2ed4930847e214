"""The load test: measure the export's quality, and test it on every engine that can run here."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import cast

from quant_pipeline.calibration.baselines import NEAREST, ORIGINAL
from quant_pipeline.calibration.codes import Codes
from quant_pipeline.data.tokenizer import Tokenizer
from quant_pipeline.engines.contract import scheme_in, with_other_inputs
from quant_pipeline.engines.engine import parse_engine
from quant_pipeline.formats import FORMATS, SOURCE
from quant_pipeline.loadtest.adapters import (
    adapters_for_export,
    measure_adapters,
    unserved_adapters,
)
from quant_pipeline.loadtest.checks import NO_SERVER, check_quality
from quant_pipeline.loadtest.draft import try_mtp_layers
from quant_pipeline.loadtest.held_out import PLANNED, UNROUNDED, HeldOut, run_held_out
from quant_pipeline.loadtest.inputs import EngineTestSetup
from quant_pipeline.loadtest.long_context import kl_by_position, try_long_context
from quant_pipeline.loadtest.on_loader import try_loader
from quant_pipeline.loadtest.on_server import try_server
from quant_pipeline.loadtest.on_transformers import try_embedded
from quant_pipeline.loadtest.scoring import score
from quant_pipeline.loadtest.verdict import give_verdict, join
from quant_pipeline.process.fork_server import warm_up
from quant_pipeline.runtime.images import load_images
from quant_pipeline.runtime.reference import Reference
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.runtime.unscored import load_unscored
from quant_pipeline.schema.facts import EngineFacts, LoadTestFacts
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.schema.request import Request
from quant_pipeline.serving.launcher import Launchers, find_installation
from quant_pipeline.serving.selection import runners_for


def load_test(
    request: Request,
    source: Path,
    dataset: Path,
    codes: Path,
    layouts: dict[str, str],
    checkpoints: dict[str, Path],
    launchers: Launchers,
    out: Path,
    device: str,
    *,
    server_devices: Sequence[str] = (),
    held_out_states: HeldOut | None = None,
    rehearsal: bool = False,
    loader_tp: int | None = None,
) -> Outcome:
    """Measure quality on held-out data, run each engine's test, and give each engine a verdict.

    `layouts` is keyed by engine, and `checkpoints` by layout. `server_devices` are all the GPUs
    leased for --tp. The held-out states are computed here unless they are given. A rehearsal times
    nothing and sets no limit on quality, which is meaningless for a random twin. `loader_tp`
    replaces --tp for the loader probes, which need no GPU for their ranks.
    """
    images = load_images(source, dataset)
    model = StreamedModel(source, device, images=images, unscored=load_unscored(dataset))
    calibrated = Codes(codes, device=device)
    runners = {name: runners_for(name, request, launchers, model.source_bytes) for name in layouts}
    embedded = next((engine for engine in runners if runners[engine].embedded), None)
    if embedded:
        warm_up()
    out.mkdir(parents=True, exist_ok=True)
    tokenizer = Tokenizer(source, request.trust_remote_code).inner
    held_out_states = held_out_states or run_held_out(
        source, dataset, codes, checkpoints, None, device, rehearsal
    )
    held_out, devices = held_out_states.tokens, tuple(server_devices) or (device,)
    text_only = images.text_only(held_out) if images else held_out
    illustrated = next((row for row in held_out if images and row in images), None)
    adapters = tuple(adapters_for_export(request, model, calibrated, out))
    setup = EngineTestSetup(
        request,
        model,
        calibrated,
        tokenizer,
        text_only,
        devices,
        out,
        rehearsal,
        illustrated,
        adapters=adapters,
    )

    reference = Reference(model, held_out, held_out_states.last[ORIGINAL])
    states = partial(held_out_states.states, model=model, codes=calibrated)
    scorer = partial(score, reference, states(PLANNED), None if rehearsal else states(NEAREST))

    engine_tests: dict[str, list[Outcome]] = {engine: [] for engine in layouts}
    scores = None
    if embedded:
        checkpoint = checkpoints[layouts[embedded]]
        outcome, scores = try_embedded(setup, checkpoint, reference, states(UNROUNDED), scorer)
        engine_tests[embedded].append(outcome)
    scores = scores or scorer()
    del scorer  # It holds any quantized output head on the GPU, which a server needs whole.

    adapted = measure_adapters(setup, reference, scores.planned.kl)

    on_long = try_long_context(setup, dataset, next(iter(checkpoints.values())))
    drafts = try_mtp_layers(setup, held_out_states, layouts, checkpoints)
    setup = replace(setup, draft_agreement=drafts.facts.get("draft_agreement"))
    verdicts = {}
    for name, layout in layouts.items():
        engine, served = parse_engine(name), _as_served(setup, reference, held_out_states, layout)
        checkpoint, loader = checkpoints[layout], None
        if launcher := runners[name].server:
            installed = find_installation(engine.name, launcher)
            starts = installed.serves_twins if rehearsal else installed.serves
            # A server on a GPU runs the same loader, so a probe would add nothing to it.
            if installed.has_loader_probe and not (starts and installed.is_real):
                sharded = request.model_copy(update={"tp": loader_tp or request.tp})
                twin = source if rehearsal else None
                loader = try_loader(installed, sharded, checkpoint, out, twin=twin)
            if starts and (loader is None or loader.passed):
                engine_tests[name].append(try_server(installed, setup, layout, checkpoint))
        verdict = give_verdict(engine, setup, checkpoint, runners[name], engine_tests[name], loader)
        doubts = {"agrees_with_reference": unserved_adapters(engine.name, request, verdict)}
        verdicts[engine.name] = join([served, verdict, Outcome({}, doubts)])

    quality = scores.engine or scores.planned
    facts: LoadTestFacts = {
        "quality": asdict(quality),
        "quality_from": "transformers" if scores.engine else "simulation",
        "simulated_kl": scores.planned.kl,
        "nearest_kl": scores.nearest.kl if scores.nearest else None,
        "layer_error": held_out_states.layer_error,
        "kl_by_position": kl_by_position(scores.token_kl, scores.positions, held_out.shape[1]),
        "routing_changed": held_out_states.routing_changed,
        "engines": {name: cast(EngineFacts, outcome.facts) for name, outcome in verdicts.items()},
    }
    narrowest = min(
        map(FORMATS.__getitem__, sorted(calibrated.spec.formats)),
        key=lambda format: format.weights.bits,
    )
    quality_findings = (
        check_quality(request, narrowest, quality.kl, scores.nearest.kl) if scores.nearest else []
    )
    unserved = [] if rehearsal or any(runner.server for runner in runners.values()) else [NO_SERVER]
    overall = Outcome({}, {"within_quality_limit": quality_findings, "serves_under_load": unserved})
    checks = join([overall, on_long, adapted, drafts, *verdicts.values()]).checks
    return Outcome({**facts, **on_long.facts, **adapted.facts, **drafts.facts}, checks)


def _as_served(
    setup: EngineTestSetup, reference: Reference, held_out_states: HeldOut, layout: str
) -> Outcome:
    """Return a layout's facts, with its own quality if it quantizes activations differently."""
    facts: EngineFacts = {"layout": layout}
    if not setup.rehearsal and (format := with_other_inputs(layout, setup.codes.plan.values())):
        (quality,) = reference.qualities(held_out_states.states(layout, setup.model, setup.codes))
        inputs = scheme_in(layout, format).inputs
        facts |= {"activations": inputs.name if inputs else SOURCE, "quality": asdict(quality)}
    return Outcome(facts)
