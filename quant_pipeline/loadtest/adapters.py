"""Prove that LoRA adapters of the original work on the export, by simulation and on a server."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from quant_pipeline.calibration.adapters import convert_adapter
from quant_pipeline.calibration.codes import Codes
from quant_pipeline.checkpoint.adapter import RELEASED, Adapter, read_adapters
from quant_pipeline.loadtest.checks import check_distance
from quant_pipeline.loadtest.correctness import distance_from
from quant_pipeline.loadtest.inputs import EngineTestSetup
from quant_pipeline.loadtest.simulation import simulate
from quant_pipeline.runtime.adapters import with_adapter
from quant_pipeline.runtime.driver import gather_hidden, run_model
from quant_pipeline.runtime.layer import Overlays
from quant_pipeline.runtime.reference import Reference
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.schema import rules
from quant_pipeline.schema.facts import AdapterFacts
from quant_pipeline.schema.findings import Finding, Outcome
from quant_pipeline.schema.request import Request
from quant_pipeline.serving.server import ServerUnderTest

# With an adapter on both models, the KL may be this many times the KL without it, plus the floor.
KL_RATIO, KL_FLOOR = 2.0, 0.01


def adapters_for_export(
    request: Request, model: StreamedModel, codes: Codes, out: Path
) -> list[Adapter]:
    """Return the request's adapters, converted into `out` if the export is folded."""
    adapters = read_adapters(request.adapter)
    if not request.fold:
        return adapters
    return [convert_adapter(x, model.inventory, codes, out / RELEASED / x.name) for x in adapters]


def measure_adapters(setup: EngineTestSetup, plain: Reference, plain_kl: float) -> Outcome:
    """Measure the KL from the original with each adapter to the export with that adapter."""
    model, tokens, request = setup.model, plain.tokens, setup.request
    limit = min(KL_RATIO * plain_kl + KL_FLOOR, request.max_kl or float("inf"))
    measured: list[AdapterFacts] = []
    findings = []
    for theirs, ours in zip(read_adapters(request.adapter), setup.adapters, strict=True):
        title = f"Running the adapter {ours.name}"
        original = run_model(model, tokens, with_adapter(model, theirs, None), title)
        export = run_model(model, tokens, with_adapter(model, ours, setup.codes.overlay), title)
        (quality,) = Reference(model, tokens, gather_hidden(original)).qualities(export)
        (effect,) = plain.qualities(original)
        measured.append(
            {"name": ours.name, "kl": quality.kl, "effect": effect.kl, "converted": request.fold}
        )
        if not (setup.rehearsal or quality.kl <= limit):
            message = (
                f"With this adapter on both models, the KL is {quality.kl:.4g} and the limit is "
                f"{limit:.4g}. Without it, the KL is {plain_kl:.4g}."
            )
            findings.append(rules.ADAPTER_WORKS.error(ours.name, message))
    return Outcome({"adapters": measured} if measured else {}, {"within_quality_limit": findings})


def judge_served_adapters(
    server: ServerUnderTest,
    setup: EngineTestSetup,
    overlays: Overlays,
    exact_inputs: Overlays,
    tokens: Tensor,
    scores: Sequence[Tensor],
) -> Outcome:
    """Compare a server's log probabilities under each adapter with simulated ones.

    An emulation gave them with activation quantization off, whose noise would hide a weak adapter.
    """
    findings = []
    for adapter, served in zip(server.adapters, scores, strict=True):
        variants = (exact_inputs,) if server.emulated else (overlays, exact_inputs)
        adapted = (with_adapter(setup.model, adapter, variant) for variant in variants)
        expected, *unrounded = simulate(setup.model, tokens, *adapted)
        distance = distance_from(expected, served, server.emulated, *unrounded)
        findings += check_distance(server.name, distance, f"With the adapter {adapter.name}")
    facts = {"served_adapters": True} if scores else {}
    return Outcome(facts, {"agrees_with_reference": findings})


def unserved_adapters(engine: str, request: Request, verdict: Outcome) -> list[Finding]:
    if not request.adapter or verdict.facts.get("served_adapters"):
        return []
    message = f"{engine} did not serve the adapters, so only the simulation vouches for them."
    return [rules.ADAPTER_WORKS.unchecked(engine, message, "Load-test them on vLLM or SGLang.")]
