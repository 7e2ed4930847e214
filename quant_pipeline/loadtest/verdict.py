"""An engine's verdict says how it was reached: `ran`, `emulated`, `contract` or `failed`."""

from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.engines.doubts import stray_doubts, stray_tensors, unread_rules
from quant_pipeline.engines.engine import Engine, ignores_rotation
from quant_pipeline.engines.serving import required_placeholders
from quant_pipeline.loadtest.inputs import TrialSetup
from quant_pipeline.schema import rules
from quant_pipeline.schema.facts import EngineFacts, Evidence
from quant_pipeline.schema.findings import Finding, Outcome, passed
from quant_pipeline.schema.steps import LOAD_TEST
from quant_pipeline.serving.launch import how_to_run, other_release_ran, serve_command


def join(outcomes: list[Outcome]) -> Outcome:
    """All of their facts, and their findings under every one of the stage's checks."""
    return Outcome(
        {name: fact for outcome in outcomes for name, fact in outcome.facts.items()},
        {
            name: [f for one in outcomes for f in one.checks.get(name, [])]
            for name in LOAD_TEST.checks
        },
    )


def give_verdict(engine: Engine, setup: TrialSetup, trials: list[Outcome]) -> Outcome:
    command = serve_command(engine.name, "CHECKPOINT", setup.request)
    common = Outcome({"version": None, "serve_command": command})
    if not trials:
        return join([common, _by_contract(engine, setup)])
    reached = join(trials).facts.get("verdict", "ran")
    if reached == "contract":  # A server was meant to run, and its finding says why it didn't.
        judged = join([common, _by_contract(engine, setup), *trials, Outcome(_no_run(engine))])
        if not judged.facts.get("crashed"):
            return judged
        crash = f"{engine} was started, and crashed on this model even when it was unquantized."
        said = f"{crash} {judged.facts.get('unverified', '')}".strip()
        return join([judged, Outcome({"unverified": said})])
    # Too slow is not wrong. A broken load limit blocks publishing by its own check.
    ran = passed(
        finding for finding in join(trials).findings if finding.rule != rules.LOAD_LIMIT.id
    )
    if ran and ignores_rotation(engine, setup.request):
        return join([common, *trials, _rotated_by_the_test(engine)])
    verdict = Outcome({"verdict": reached if ran else "failed"})
    doubts = list(other_release_ran(engine))
    if reached == "emulated" and (tp := setup.request.tp) > 1:
        message = f"The emulation has one rank, so only the rules vouch for --tp {tp}."
        doubts.append(rules.SHARD_GROUPS.unchecked(str(engine), message, how_to_run(engine)))
    return join([common, *trials, verdict, _unverified(doubts)])


def _rotated_by_the_test(engine: Engine) -> Outcome:
    """The test applied the rotation after loading, so it can't vouch for the engine on its own."""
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


def _by_contract(engine: Engine, setup: TrialSetup) -> Outcome:
    fix = how_to_run(engine, or_emulate=True)
    facts = _no_run(engine) | {"how_to_run": fix}
    checks = {}
    config = read_config(setup.source)
    doubts = list(unread_rules(engine, config, setup.codes.spec.linears))
    doubts += stray_doubts(engine, stray_tensors(config, setup.model.inventory.unloaded))
    if setup.request.require_ran and not setup.rehearsal:
        message = f"{engine} did not run, and --require-ran is set."
        checks["required_engines_ran"] = [rules.ENGINE_RAN.error(str(engine), message, fix)]
    if placeholders := ", ".join(required_placeholders(engine, config)):
        message = f"The files carry a workaround ({placeholders}) that has not run on {engine}."
        doubts.append(rules.ENGINE_ARCHITECTURE.unchecked(str(engine), message, fix))
    return join([Outcome(facts, checks), _unverified(doubts)])


def _unverified(doubts: list[Finding]) -> Outcome:
    """The card and the report show the fact beside the verdict."""
    facts: EngineFacts = {"unverified": " ".join(doubt.message for doubt in doubts)}
    return Outcome(facts, {"loads_every_tensor": doubts}) if doubts else Outcome()
