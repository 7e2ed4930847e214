"""An engine's verdict: `ran`, `emulated`, `loaded`, `contract` or `failed`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from quant_pipeline.checkpoint.config import Config
from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.engines.doubts import stray_doubts, stray_tensors, unread_rules
from quant_pipeline.engines.engine import Engine, ignores_rotation
from quant_pipeline.engines.serving import required_placeholders
from quant_pipeline.schema import rules
from quant_pipeline.schema.facts import EngineFacts, Evidence, Verdict
from quant_pipeline.schema.findings import Finding, Outcome, passed
from quant_pipeline.schema.request import Request
from quant_pipeline.schema.steps import LOAD_TEST
from quant_pipeline.serving.launcher import find_installation
from quant_pipeline.serving.selection import (
    Runners,
    emulation_obstacle,
    how_to_run,
    other_release_ran,
    serve_command,
)

if TYPE_CHECKING:  # A forecast uses this module without importing torch.
    from quant_pipeline.loadtest.inputs import EngineTestSetup


def best_verdict(
    engine: Engine, request: Request, runners: Runners, source_bytes: int
) -> tuple[Verdict, str]:
    """Return the verdict that an engine gets if all of its tests pass, and the reason for it."""
    if runners.server:
        installed = find_installation(engine.name, runners.server)
        if installed.is_real:
            return "ran", "its server will be started and tested."
        if obstacle := emulation_obstacle(installed, source_bytes):
            if installed.has_loader_probe:
                return "loaded", f"only its own loader will run. {' '.join(obstacle)}"
            return "contract", f"the model is too large. {' '.join(obstacle)}"
        return "emulated", "its own code will run on the CPU, with torch for its kernels."
    if runners.embedded and ignores_rotation(engine, request):
        return (
            "contract",
            "it ignores a rotation, so the test will have to apply that after loading.",
        )
    if runners.embedded:
        return "ran", "the model fits the device's total memory."
    if engine.name == "transformers":
        return "contract", "the embedded engine cannot hold the model."
    return "contract", f"it is not configured. {how_to_run(engine, or_emulate=True)}"


def contract_doubts(
    engine: Engine, config: Config, linears: Iterable[str], strays: Sequence[str]
) -> list[Finding]:
    """List what an engine's contract doesn't cover, for an engine that doesn't run."""
    return [*unread_rules(engine, config, linears), *stray_doubts(engine, strays)]


def join(outcomes: list[Outcome]) -> Outcome:
    """Merge outcomes into one that has all of their facts, and every check of the load test."""
    return Outcome(
        {name: fact for outcome in outcomes for name, fact in outcome.facts.items()},
        {
            name: [f for outcome in outcomes for f in outcome.checks.get(name, [])]
            for name in LOAD_TEST.checks
        },
    )


def give_verdict(
    engine: Engine,
    setup: "EngineTestSetup",
    checkpoint: Path,
    runners: Runners,
    engine_tests: list[Outcome],
    loader: Outcome | None = None,
) -> Outcome:
    """Give an engine its best possible verdict, unless its tests didn't run or didn't pass.

    `loader` is the outcome of the engine's loader probe, if one ran.
    """
    loader = loader or Outcome()
    has_loaded = loader.facts.get("verdict") in ("loaded", "failed")
    served = _by_serving(engine, setup, checkpoint, runners, engine_tests, has_loaded)
    # The later outcome's verdict wins.
    is_stronger = has_loaded and served.facts["verdict"] == "contract"
    judged = join([served, loader] if is_stronger else [loader, served])
    if unverified := " ".join(one.facts.get("unverified", "") for one in (served, loader)).strip():
        return join([judged, Outcome({"unverified": unverified})])
    return judged


def _by_serving(
    engine: Engine,
    setup: "EngineTestSetup",
    checkpoint: Path,
    runners: Runners,
    engine_tests: list[Outcome],
    has_loaded: bool,
) -> Outcome:
    command = serve_command(engine.name, checkpoint, setup.request)
    common = Outcome({"version": None, "serve_command": command})
    if not engine_tests:
        return join([common, _by_contract(engine, setup, has_loaded)])
    if join(engine_tests).facts.get("verdict") == "contract":
        # A server was meant to run, and its finding says why it didn't.
        judged = join(
            [
                common,
                _by_contract(engine, setup, has_loaded),
                *engine_tests,
                Outcome(_no_run(engine)),
            ]
        )
        if not judged.facts.get("crashed"):
            return judged
        crash = f"{engine} was started, and crashed on this model even when it was unquantized."
        unverified = f"{crash} {judged.facts.get('unverified', '')}".strip()
        return join([judged, Outcome({"unverified": unverified})])
    # A missed speed limit blocks publishing through its own check, and leaves the verdict alone.
    ran = passed(
        finding for finding in join(engine_tests).findings if finding.rule != rules.LOAD_LIMIT.id
    )
    best, _ = best_verdict(engine, setup.request, runners, setup.model.source_bytes)
    if ran and best == "contract":
        return join([common, *engine_tests, _rotated_by_the_test(engine)])
    verdict = Outcome({"verdict": best if ran else "failed"})
    doubts = list(other_release_ran(engine))
    if best == "emulated" and (tp := setup.request.tp) > 1:
        ep = " --ep" * setup.request.ep
        witness = "its loader vouches" if has_loaded else "the rules vouch"
        message = f"The emulation has one rank, so only {witness} for --tp {tp}{ep}."
        fix = f"Run again where {engine.name} has {tp} GPUs. {how_to_run(engine)}"
        doubts.append(rules.SHARD_GROUPS.unchecked(str(engine), message, fix))
    return join([common, *engine_tests, verdict, _unverified(doubts)])


def _rotated_by_the_test(engine: Engine) -> Outcome:
    """Give `contract` to an engine that agreed only because the test applied the rotation."""
    message = (
        f"{engine} ignores this checkpoint's rotation when it loads it, and then writes nonsense. "
        "It agreed with the reference only once the test had applied the rotation."
    )
    fix = "Serve it on vLLM, or apply the online transforms of transform_config after loading."
    doubt = rules.SCALES_CONSUMED.unchecked(str(engine), message, fix)
    return join([Outcome({"verdict": "contract", "how_to_run": fix}), _unverified([doubt])])


def _no_run(engine: Engine) -> EngineFacts:
    evidence: Evidence = {"release": engine.contract.version, "device": None, "kernels": None}
    return {"verdict": "contract", "version": None, "evidence": evidence}


def _by_contract(engine: Engine, setup: "EngineTestSetup", has_loaded: bool) -> Outcome:
    """Judge an engine that served nothing. If its loader ran, the rules' gaps don't matter."""
    fix = how_to_run(engine, or_emulate=True)
    if has_loaded:
        fix = f"Run again where {engine.name} has a GPU. {how_to_run(engine)}"
    facts = _no_run(engine) | {"how_to_run": fix}
    checks = {}
    config = read_config(setup.source)
    strays = stray_tensors(config, setup.model.inventory.unloaded)
    doubts = [] if has_loaded else contract_doubts(engine, config, setup.codes.spec.linears, strays)
    if setup.request.require_ran and not setup.rehearsal:
        message = f"{engine} did not run, and --require-ran is set."
        checks["required_engines_ran"] = [rules.ENGINE_RAN.error(str(engine), message, fix)]
    if not has_loaded and (placeholders := ", ".join(required_placeholders(engine, config))):
        message = f"The files carry a workaround ({placeholders}) that has not run on {engine}."
        doubts.append(rules.ENGINE_ARCHITECTURE.unchecked(str(engine), message, fix))
    return join([Outcome(facts, checks), _unverified(doubts)])


def _unverified(doubts: list[Finding]) -> Outcome:
    """Record doubts as findings, and as a fact that reports show beside the verdict."""
    facts: EngineFacts = {"unverified": " ".join(doubt.message for doubt in doubts)}
    return Outcome(facts, {"loads_every_tensor": doubts}) if doubts else Outcome()
