"""What `plan` reports: the rehearsal's result, and what the real run would take."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from rich.filesize import decimal

from quant_pipeline.checkpoint.config import Config
from quant_pipeline.checkpoint.encoded import refuse_undecodable
from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.data.dataset import generates_own_data, refuse_oversized_generation
from quant_pipeline.data.limits import too_large_to_generate
from quant_pipeline.devices.gpus import allowed_gpus, device_kind, visible_gpus
from quant_pipeline.engines.doubts import cache_doubts, stray_doubts, unread_rules
from quant_pipeline.engines.engine import ignores_rotation, parse_engine
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import FORMATS, SOURCE
from quant_pipeline.fs.digests import file_digest
from quant_pipeline.fs.files import cache_folder
from quant_pipeline.hub.fetch import ModelRef, model_name, weights_bytes
from quant_pipeline.preflight.estimates import Estimate, estimate, shortage, shortages
from quant_pipeline.preflight.estimator.machines import Machine, parse_machine
from quant_pipeline.preflight.needs import Needs, this_machine
from quant_pipeline.preflight.servers import server_shortages
from quant_pipeline.process.progress import announce
from quant_pipeline.release.publish import refuse_unusable_output
from quant_pipeline.schema import rules
from quant_pipeline.schema.facts import EngineFacts, RecipeFacts, facts_of
from quant_pipeline.schema.findings import Finding, passed
from quant_pipeline.schema.request import Request, parse_options
from quant_pipeline.schema.spec import QuantSpec
from quant_pipeline.serving.embedded.capacity import holds
from quant_pipeline.serving.launch import (
    emulation_obstacle,
    how_to_run,
    other_release_ran,
    runners_for,
)
from quant_pipeline.serving.launcher import find_installation
from quant_pipeline.stages.dataset import refuse_mistakes, rehearse_request
from quant_pipeline.stages.freeze import DEFAULT_SIZE, start_chain
from quant_pipeline.stages.services import Services
from quant_pipeline.tasks.evaluate import fitting_cap, list_tasks, scoring_engine
from quant_pipeline.tasks.job import Listed
from quant_pipeline.watch.recipes import with_watched_options

if TYPE_CHECKING:
    from quant_pipeline.preflight.estimator.whole_run import Projection

NOT_ESTIMATED = rules.RESOURCES.unchecked(
    "estimate",
    "Memory and time could not be estimated, as the model's code needs real values to run.",
    "A run will start whatever its size, and take smaller batches if memory runs out.",
)


@dataclass(frozen=True)
class Forecast:
    model: str
    format: str
    status: Literal["feasible", "refused"]
    findings: list[Finding]
    scheme: str = ""
    layers: list[dict[str, Any]] = field(default_factory=list)
    # For each engine: its layout, the best verdict that a run could reach here, and why;
    # then the twin's verdict, and the evidence for that.
    engines: dict[str, dict[str, Any]] = field(default_factory=dict)
    device: str = ""
    bits: float = 0
    # With --max-kl, only the search can tell how much wider the checkpoint will be.
    size_is_minimum: bool = False
    source_bytes: int = 0
    bytes: int = 0
    memory_bytes: int = 0
    disk_bytes: int = 0
    seconds: float = 0
    # The peak on each GPU, and what calibrating one layer copies to and from it. 0 on a CPU.
    device_bytes: int = 0
    copied_bytes: int = 0
    stage_seconds: dict[str, int] = field(default_factory=dict)


class ConfigOnlyHub:
    """Stands for the hub when the model is a folder with a config.json and no weights."""

    def resolve(self, text: str) -> ModelRef:
        folder = Path(model_name(text))
        refuse_undecodable(text, read_config(folder), [file.name for file in folder.iterdir()])
        return ModelRef(str(folder), file_digest(folder / "config.json"))

    def content_digest(self, ref: ModelRef) -> str:
        return ref.revision

    def fetch_config(self, ref: ModelRef) -> Path:
        return Path(ref.name)

    def fetch_model(self, ref: ModelRef) -> Path:
        raise Refusal(f"{ref.name} holds no weights.", "Only `plan` works from a config alone.")


def forecast(
    services: Services,
    model: str,
    format: str,
    options: Mapping[str, Any],
    calibrate_on: str | None = None,
    with_costs: bool = True,
) -> Forecast:
    """For this machine, or for the one that `calibrate_on` names. The rehearsal runs here."""
    try:
        rented = None if calibrate_on is None else parse_machine(calibrate_on)
        return _forecast(services, model, format, options, rented, with_costs)
    except Refusal as refusal:
        reason = rules.REQUEST.error(model, refusal.cause, refusal.fix)
        return Forecast(model, format, "refused", [reason])


def _forecast(
    services: Services,
    model: str,
    format: str,
    options: Mapping[str, Any],
    rented: Machine | None,
    with_costs: bool,
) -> Forecast:
    config_only = _holds_only_a_config(model_name(model))
    if config_only:
        services = replace(services, hub=ConfigOnlyHub())
    if rented and not visible_gpus():  # Then --device speaks of the rented machine's GPUs.
        options = {**options, "device": "cpu"}
    chain = start_chain(services.hub, model, None, format, options)
    if rented:
        given = parse_options(with_watched_options(chain.request.model, format, options))
        samples, length = DEFAULT_SIZE["cuda"]
        size = {"samples": given.samples or samples, "length": given.length or length}
        chain = replace(chain, request=chain.request.model_copy(update=size))
    request = chain.request
    config = services.hub.fetch_config(chain.model)
    refuse_mistakes(request, config, services.launchers)
    listed = list_tasks(request)
    if not config_only:  # Which has no tokenizer to count the prompts' tokens.
        fitting_cap(request, config)
    # Trying a URL would write to it.
    if "://" not in str(request.output):
        refuse_unusable_output(services.store, chain)
    outcomes = {artifact.stage: artifact.outcome for artifact in rehearse_request(services, chain)}
    findings = [finding for outcome in outcomes.values() for finding in outcome.findings]
    if not passed(findings):
        return Forecast(request.model, format, "refused", findings)

    facts = facts_of(outcomes)["recipe"]
    needs = estimate(request, facts, None if config_only else weights_bytes(chain.model))
    twins = facts_of(outcomes)["rehearsal"].get("engines", {})
    engines = {
        engine: {"layout": layout, **_verdict(engine, request, services, needs, twin, rented)}
        for engine, layout in facts["layouts"].items()
        for twin in [twins.get(parse_engine(engine).name, {})]
    }
    findings += _doubts(request, engines, read_config(config), facts)
    costs = {}
    if with_costs:
        announce(format, "estimating", "by running its code without values")
        counted = Needs(facts, config, rented or _measured(request.device))
        lacking = (
            _lacking_there(request, counted)
            if rented
            else _lacking_here(request, counted, services, listed)
        )
        where = rented.name if rented else "this machine"
        findings += [rules.RESOURCES.warning(where, each.cause, each.fix) for each in lacking]
        findings += [] if (projection := counted.projection(request)) else [NOT_ESTIMATED]
        costs = _costs(projection, counted.machine) if projection else {}
    return Forecast(
        request.model,
        format,
        "feasible",
        findings,
        scheme=_scheme(QuantSpec.from_json(facts["recipe"])),
        layers=facts["layers"],
        engines=engines,
        device=rented.name if rented else device_kind(request.device),
        bits=needs.bits,
        size_is_minimum=request.max_kl is not None,
        source_bytes=needs.source_bytes,
        bytes=needs.bytes,
        disk_bytes=needs.disk_bytes,
        **costs,
    )


def _measured(device: str) -> Machine:
    from quant_pipeline.preflight.estimator.rates import with_measured_rates

    first = next((gpu.device for gpu in allowed_gpus(device)), "cpu")
    return with_measured_rates(this_machine(device), first)


def _costs(projection: "Projection", machine: Machine) -> dict[str, Any]:
    return {
        "memory_bytes": projection.peak_bytes * (1 if machine.is_gpu else machine.count),
        "device_bytes": projection.peak_bytes * machine.is_gpu,
        "copied_bytes": round(projection.layer.copied_bytes),
        "seconds": round(projection.seconds),
        "stage_seconds": {stage: round(cost.seconds) for stage, cost in projection.costs.items()},
    }


def _holds_only_a_config(name: str) -> bool:
    folder = Path(name)
    has_config = folder.is_absolute() and (folder / "config.json").is_file()
    return has_config and not any(any(folder.glob(f"*.{kind}")) for kind in ("safetensors", "bin"))


def _scheme(spec: QuantSpec) -> str:
    scheme = spec.format
    if FORMATS[scheme].weights.is_integer:
        scheme += f" in groups of {spec.int4_group}"
    if spec.wider:
        scheme += " or left" if spec.wider == SOURCE else f" or {spec.wider}"
    return scheme + ", folded" * spec.fold


def _verdict(
    engine: str,
    request: Request,
    services: Services,
    needs: Estimate,
    twin: EngineFacts,
    rented: Machine | None,
) -> dict[str, Any]:
    """The best that the model could get, and what its twin did get."""
    name = parse_engine(engine).name
    embedded, server = runners_for(engine, request, services.launchers, needs.loaded_bytes)
    if rented:
        embedded = name == "transformers" and holds(needs.loaded_bytes, "cuda", rented.memory)
    installed = find_installation(name, server) if server else None
    verdict, why = "contract", f"it is not configured. {how_to_run(engine, or_emulate=True)}"
    if installed and installed.emulated:
        verdict, why = "emulated", "its own code will run on the CPU, with torch for its kernels."
        if obstacle := emulation_obstacle(installed, needs.loaded_bytes):
            verdict, why = "contract", f"the model is too large. {' '.join(obstacle)}"
        elif twin.get("verdict") == "contract":
            verdict, why = "contract", f"its twin was not emulated. {twin['how_to_run']}"
    elif installed:
        verdict, why = "ran", "its server will be started and tested."
    elif embedded and ignores_rotation(engine, request):
        why = "it ignores a rotation, so the test will have to apply that after loading."
    elif embedded:
        verdict, why = "ran", "the model fits the device's total memory."
    elif name == "transformers":
        why = "the embedded engine cannot hold the model."
    seen = {"twin": twin.get("verdict"), "evidence": twin.get("evidence")}
    return {"verdict": verdict, "why": why, **seen}


def _doubts(
    request: Request, engines: dict[str, dict[str, Any]], config: Config, facts: RecipeFacts
) -> Iterator[Finding]:
    """What the run would say beside its verdicts."""
    for text, expected in engines.items():
        engine, runs = parse_engine(text), expected["verdict"] != "contract"
        if runs:
            yield from other_release_ran(engine)
        else:
            yield from unread_rules(engine, config, facts["recipe"]["linears"])
            yield from stray_doubts(engine, facts.get("strays", []))
        if request.kv_cache:
            yield from cache_doubts(engine, config)


def _lacking_here(
    request: Request, needs: Needs, services: Services, listed: dict[str, Listed]
) -> list[Refusal]:
    """`run` refuses these. `plan` only warns, as the run may be meant for another machine."""
    lacking = shortages(request, needs.facts, cache_folder("models"), needs.peak)
    lacking += server_shortages(request, needs.facts, services.launchers)
    try:
        data_free = QuantSpec.from_json(needs.facts["recipe"]).data_free
        refuse_oversized_generation(request, needs.config, request.device, data_free)
    except Refusal as refusal:
        lacking.append(refusal)
    if request.has_tasks_or_answers:
        size = estimate(request, needs.facts).source_bytes
        try:
            scoring_engine(request, services.launchers, listed, size)
        except Refusal as refusal:
            lacking.append(refusal)
    return lacking


def _lacking_there(request: Request, needs: Needs) -> list[Refusal]:
    memory, whole = int(needs.machine.memory), estimate(request, needs.facts).loaded_bytes
    lacking = [*shortage(request, Refusal, "GPU memory", needs.peak, memory)]
    if (
        generates_own_data(request, QuantSpec.from_json(needs.facts["recipe"]).data_free)
        and whole >= memory
    ):
        lacking.append(too_large_to_generate(whole, f"one GPU has {decimal(memory)}"))
    return lacking
