"""The forecast that `quant-pipeline plan` prints: a run's size, cost and best possible verdicts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from rich.filesize import decimal

from quant_pipeline.checkpoint.config import Config
from quant_pipeline.checkpoint.encoded import refuse_undecodable
from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.data.dataset import generates_own_data, refuse_oversized_generation
from quant_pipeline.data.limits import too_large_to_generate
from quant_pipeline.devices.gpus import allowed_gpus, device_kind
from quant_pipeline.engines.doubts import cache_doubts
from quant_pipeline.engines.engine import parse_engine
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import FORMATS, SOURCE
from quant_pipeline.fs.digests import file_digest
from quant_pipeline.fs.files import cache_folder
from quant_pipeline.hub.fetch import ModelRef, model_name
from quant_pipeline.loadtest.verdict import best_verdict, contract_doubts
from quant_pipeline.preflight.estimates import Estimate, estimate
from quant_pipeline.preflight.estimator.machines import Machine
from quant_pipeline.preflight.needs import Needs, this_machine
from quant_pipeline.preflight.servers import server_shortages
from quant_pipeline.process.progress import announce
from quant_pipeline.schema import rules
from quant_pipeline.schema.facts import EngineFacts, RecipeFacts, facts_of
from quant_pipeline.schema.findings import Finding, Outcome, passed
from quant_pipeline.schema.request import Request
from quant_pipeline.schema.spec import QuantSpec
from quant_pipeline.serving.embedded.capacity import holds
from quant_pipeline.serving.launcher import Launchers
from quant_pipeline.serving.selection import (
    other_release_ran,
    runners_for,
)
from quant_pipeline.tasks.evaluate import scoring_engine
from quant_pipeline.tasks.job import Listed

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
    # The options that choose the formats, with any --like spelled out.
    options: str = ""
    layers: list[dict[str, Any]] = field(default_factory=list)
    # For each engine: its layout, the best verdict that a run could reach here with the reason,
    # and the twin's verdict with its evidence.
    engines: dict[str, dict[str, Any]] = field(default_factory=dict)
    device: str = ""
    bits: float = 0
    # With --max-kl, only the search can tell how much larger the checkpoint will be.
    size_is_minimum: bool = False
    source_bytes: int = 0
    bytes: int = 0
    memory_bytes: int = 0
    disk_bytes: int = 0
    seconds: float = 0
    # The peak memory on each GPU, and the bytes copied to and from it to calibrate one layer.
    # Both are 0 on a CPU.
    device_bytes: int = 0
    copied_bytes: int = 0
    stage_seconds: dict[str, int] = field(default_factory=dict)


class ConfigOnlyHub:
    """Replaces the hub when the model is a folder with a config.json and no weights."""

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


def forecast_run(
    request: Request,
    config: Path,
    outcomes: Mapping[str, Outcome],
    tasks: dict[str, Listed],
    launchers: Launchers,
    *,
    source_bytes: int | None,
    rented: Machine | None,
    with_costs: bool,
) -> Forecast:
    """Forecast a run on this machine, or on the `rented` one, from its rehearsal's `outcomes`.

    `source_bytes` is None if only the model's config is available.
    """
    format = request.format
    findings = [finding for outcome in outcomes.values() for finding in outcome.findings]
    if not passed(findings):
        return Forecast(request.model, format, "refused", findings)

    facts = facts_of(outcomes)["recipe"]
    needs = estimate(
        request, facts, source_bytes, rented.count * rented.host_memory if rented else None
    )
    twins = facts_of(outcomes)["rehearsal"].get("engines", {})
    engines = {
        engine: {"layout": layout, **_outlook(engine, request, launchers, needs, twin, rented)}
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
            else _lacking_here(request, counted, launchers, tasks)
        )
        where = rented.name if rented else "this machine"
        findings += [rules.RESOURCES.warning(where, lack.cause, lack.fix) for lack in lacking]
        findings += [] if (projection := counted.projection(request)) else [NOT_ESTIMATED]
        costs = _costs(projection, counted.machine) if projection else {}
    return Forecast(
        request.model,
        format,
        "feasible",
        findings,
        scheme=scheme_text(QuantSpec.from_json(facts["recipe"])),
        options=request.spelled_out,
        layers=facts["layers"],
        engines=engines,
        device=rented.name if rented else device_kind(request.device),
        bits=needs.bits,
        size_is_minimum=request.has_budget and not request.bits,
        source_bytes=needs.source_bytes,
        bytes=needs.bytes,
        disk_bytes=needs.disk_bytes,
        **costs,
    )


def _measured(device: str) -> Machine:
    """Describe this machine, with rates from a short benchmark."""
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


def holds_only_a_config(name: str) -> bool:
    folder = Path(name)
    has_config = folder.is_absolute() and (folder / "config.json").is_file()
    return has_config and not any(any(folder.glob(f"*.{kind}")) for kind in ("safetensors", "bin"))


def scheme_text(spec: QuantSpec) -> str:
    scheme = spec.format
    if FORMATS[scheme].weights.is_integer:
        scheme += f" in groups of {spec.int4_group}"
    if spec.wider:
        scheme += " or left" if spec.wider == SOURCE else f" or {spec.wider}"
    return scheme + ", folded" * spec.fold


def _outlook(
    engine: str,
    request: Request,
    launchers: Launchers,
    sizes: Estimate,
    twin: EngineFacts,
    rented: Machine | None,
) -> dict[str, Any]:
    """Return the best verdict that the model could get on an engine, and the twin's verdict."""
    runners = runners_for(engine, request, launchers, sizes.loaded_bytes)
    if rented and parse_engine(engine).name == "transformers":
        runners = runners._replace(embedded=holds(sizes.loaded_bytes, "cuda", rented.memory))
    verdict, why = best_verdict(parse_engine(engine), request, runners, sizes.loaded_bytes)
    if verdict == "emulated" and twin.get("verdict") in ("contract", "loaded"):
        verdict, why = twin["verdict"], f"its twin was not emulated. {twin['how_to_run']}"
    elif verdict == "loaded" and twin.get("verdict") == "contract":
        verdict, why = "contract", f"its loader did not judge the twin. {twin['how_to_run']}"
    return {
        "verdict": verdict,
        "why": why,
        "twin": twin.get("verdict"),
        "evidence": twin.get("evidence"),
    }


def _doubts(
    request: Request, engines: dict[str, dict[str, Any]], config: Config, facts: RecipeFacts
) -> Iterator[Finding]:
    """Yield the caveats that the run would report with its verdicts."""
    for text, expected in engines.items():
        engine, runs = parse_engine(text), expected["verdict"] != "contract"
        if runs:
            yield from other_release_ran(engine)
        else:
            linears, strays = facts["recipe"]["linears"], facts.get("strays", [])
            yield from contract_doubts(engine, config, linears, strays)
        if request.kv_cache:
            yield from cache_doubts(engine, config)


def _lacking_here(
    request: Request, needs: Needs, launchers: Launchers, listed: dict[str, Listed]
) -> list[Refusal]:
    """List what this machine lacks for the run.

    `run` refuses on these. `quant-pipeline plan` only warns, as the run may be meant for elsewhere.
    """
    lacking = needs.shortages(request, cache_folder("models"))
    lacking += server_shortages(request, needs.facts, launchers)
    try:
        data_free = QuantSpec.from_json(needs.facts["recipe"]).data_free
        refuse_oversized_generation(request, needs.config, request.device, data_free)
    except Refusal as refusal:
        lacking.append(refusal)
    if request.has_tasks_or_answers:
        size = estimate(request, needs.facts).source_bytes
        try:
            scoring_engine(request, launchers, listed, size)
        except Refusal as refusal:
            lacking.append(refusal)
    return lacking


def _lacking_there(request: Request, needs: Needs) -> list[Refusal]:
    """List what the machine that --calibrate-on names lacks for the run."""
    memory, whole = int(needs.machine.memory), estimate(request, needs.facts).loaded_bytes
    lacking = needs.memory_shortage(request)
    if (
        generates_own_data(request, QuantSpec.from_json(needs.facts["recipe"]).data_free)
        and whole >= memory
    ):
        lacking.append(too_large_to_generate(whole, f"one GPU has {decimal(memory)}"))
    return lacking
