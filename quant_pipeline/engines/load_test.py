"""The last stage: measure the export's quality, and try it on every engine that can be run."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from quant_pipeline.calibration.codes import Codes
from quant_pipeline.calibration.nearest import nearest_overlays
from quant_pipeline.checks import rules
from quant_pipeline.checks.engine import check_quality
from quant_pipeline.data.dataset import load_tokens
from quant_pipeline.data.tokenizer import Tokenizer
from quant_pipeline.engines import CHECKS
from quant_pipeline.engines.bench import Bench
from quant_pipeline.engines.contracts import (
    MODELOPT,
    Engine,
    layout_for,
    parse_engine,
    required_placeholders,
)
from quant_pipeline.engines.embedded.capacity import embedded_engine_holds
from quant_pipeline.engines.embedded.fresh_process import warm_up
from quant_pipeline.engines.embedded.trial import try_embedded
from quant_pipeline.engines.launch import (
    Launchers,
    how_to_run,
    launcher_for,
    serve_command,
)
from quant_pipeline.engines.reference import Overlays, Reference, score, with_fp8_activations
from quant_pipeline.engines.server_trial import try_server
from quant_pipeline.findings import Finding, Outcome
from quant_pipeline.models.evaluation import run_model
from quant_pipeline.models.files import read_config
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
    rehearsal: bool = False,
) -> Outcome:
    """`server_devices` are all the GPUs leased for --tp. A rehearsal starts no server, and sets
    no limit on quality, which means nothing in a random twin."""
    model, plan = StreamedModel(source, device), Codes(codes)
    size = sum(info.end - info.start for info in model.headers.values())
    layouts = {
        engine: layout_for(engine, plan.plan.values(), read_config(source), request.gpu)
        for engine in map(parse_engine, request.engine)
    }
    embedded = next((engine for engine in layouts if engine.name == "transformers"), None)
    if embedded and embedded_engine_holds(size, device):
        warm_up()
    else:
        embedded = None
    out.mkdir(parents=True, exist_ok=True)
    tokenizer = Tokenizer(source, request.trust_remote_code).inner
    held_out, devices = load_tokens(dataset, "held_out"), tuple(server_devices) or (device,)
    bench = Bench(request, model, plan, tokenizer, held_out, devices, out, rehearsal)

    reference = Reference.run(model, plan.overlay, held_out)
    nearest = None if rehearsal else run_model(model, held_out, nearest_overlays(model, plan))
    trials: dict[Engine, list[Outcome]] = {engine: [] for engine in layouts}
    scores = None
    if embedded:
        checkpoint = checkpoints[layouts[embedded]]
        trial, scores = try_embedded(bench, checkpoint, reference, nearest)
        trials[embedded].append(trial)
    scores = scores or score(reference, nearest)
    quality = scores.engine or scores.planned
    facts: dict[str, Any] = {
        "quality": asdict(quality),
        "quality_from": "transformers" if scores.engine else "simulation",
        "simulated_kl": scores.planned.kl,
        "nearest_kl": scores.nearest.kl if scores.nearest else None,
        "layer_error": reference.layer_error,
        "engines": {},
    }
    checks: dict[str, list[Finding]] = {name: [] for name in CHECKS}
    if scores.nearest:
        checks["within_quality_limit"] = check_quality(request, quality.kl, scores.nearest.kl)

    for engine, layout in layouts.items():
        own: dict[str, Any] = {"layout": layout}
        overlays: Overlays = plan.overlay
        if layout == MODELOPT and "mxfp4" in plan.plan.values() and not rehearsal:
            overlays = partial(with_fp8_activations, plan)
            served = replace(reference, planned=run_model(model, held_out, overlays))
            own |= {"activations": "fp8", "quality": asdict(score(served).planned)}
        launcher = launcher_for(engine.name, request, launchers)
        if launcher and not rehearsal:
            trials[engine].append(
                try_server(engine.name, launcher, bench, checkpoints[layout], overlays)
            )
        verdict = _verdict(engine, bench, trials[engine])
        facts["engines"][engine.name] = own | verdict.facts
        for name, findings in verdict.checks.items():
            checks[name] += findings
    return Outcome(facts, checks)


def _verdict(engine: Engine, bench: Bench, trials: list[Outcome]) -> Outcome:
    """Join an engine's trials. One that had none gets `contract`, and the way to `ran`."""
    request = bench.request
    facts: dict[str, Any] = {
        "version": None,
        "serve_command": serve_command(engine.name, "CHECKPOINT", request),
    }
    checks: dict[str, list[Finding]] = {name: [] for name in CHECKS}
    for trial in trials:
        facts |= trial.facts
        for name, findings in trial.checks.items():
            checks[name] += findings
    if trials:
        # Too slow is not wrong: a broken load limit blocks publishing by its own check.
        wrong = [f for f in Outcome({}, checks).findings if f.rule != "load-limit"]
        verdict = "failed" if any(f.severity == "error" for f in wrong) else "ran"
        return Outcome(facts | {"verdict": verdict}, checks)

    facts |= {"verdict": "contract", "how_to_run": how_to_run(engine.name)}
    if request.require_ran and not bench.rehearsal:
        message = f"{engine} did not run, and --require-ran is set."
        finding = Finding("engine-ran", "error", str(engine), message, facts["how_to_run"])
        checks["required_engines_ran"].append(finding)
    if placeholders := required_placeholders(engine, read_config(bench.source)):
        facts["unverified"] = (
            f"The files carry a workaround ({', '.join(placeholders)}) "
            f"that has not run on {engine}."
        )
        checks["loads_every_tensor"].append(
            rules.ENGINE_ARCHITECTURE.unchecked(
                str(engine), facts["unverified"], facts["how_to_run"]
            )
        )
    return Outcome(facts, checks)
