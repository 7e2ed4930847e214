"""The first stage: find out whether the request can work, then gather its tokens."""

from dataclasses import replace
from pathlib import Path

from quant_pipeline.checkpoint.files import implied_dtype
from quant_pipeline.data.dataset import (
    build_dataset,
    dataset_identity,
    generates_own_data,
    refuse_oversized_generation,
)
from quant_pipeline.engines.engine import SERVERS
from quant_pipeline.fs.digests import file_digest
from quant_pipeline.loadtest import server_crashed
from quant_pipeline.preflight.needs import Needs, this_machine
from quant_pipeline.preflight.servers import refuse_unservable_here, server_shortages
from quant_pipeline.process.progress import announce
from quant_pipeline.release.publish import refuse_unusable_output
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.schema.request import Request
from quant_pipeline.schema.spec import QuantSpec
from quant_pipeline.serving.launch import engine_identity, installations
from quant_pipeline.serving.launcher import Launchers
from quant_pipeline.stages.keys import READS
from quant_pipeline.stages.services import Services
from quant_pipeline.stages.tasks import plan_tasks
from quant_pipeline.store.artifacts import Artifact
from quant_pipeline.store.chain import Chain
from quant_pipeline.tasks.evaluate import list_tasks

FEASIBLE = "request_is_feasible"
# The files from which the twin is built.
TWIN_FILES = ("config.json", "preprocessor_config.json", "*.py")


def prepare_dataset(services: Services, chain: Chain) -> list[Artifact]:
    """No weights are fetched until the rehearsal has passed."""
    request, config = chain.request, services.hub.fetch_config(chain.model)
    if request.engine_reason:
        announce(request.format, f"for {request.engine[0]}", request.engine_reason)
    refuse_mistakes(request, config, services.launchers)
    listed = list_tasks(request)
    refuse_unusable_output(services.store, chain)
    rehearsed = rehearse_request(services, chain)
    if not rehearsed[-1].outcome.passed:
        return rehearsed
    # While there is still time to stop the run and mend its source or its request.
    for finding in rehearsed[0].outcome.findings:
        if finding.severity == "warning":
            announce(request.format, "warning", f"{finding.subject}: {finding.message}")
    facts = chain.extended(rehearsed).facts(services.store)["recipe"]
    for shortage in server_shortages(request, facts, services.launchers):
        raise shortage
    rehearsed += plan_tasks(services, chain.extended(rehearsed), listed)
    data_free = QuantSpec.from_json(facts["recipe"]).data_free
    is_own = generates_own_data(request, data_free)

    def make(out: Path) -> Outcome:
        if not is_own:
            return build_dataset(request, config, out, "cpu", data_free)
        refuse_oversized_generation(request, config, request.device, data_free)
        Needs(facts, config, this_machine(request.device)).refuse_if_too_large(request, out)
        (source,) = services.inputs(chain)
        return services.on_device(
            chain, lambda device: build_dataset(request, source, out, device, data_free)
        )

    identity = {
        "config": file_digest(config / "config.json"),
        "text": dataset_identity(request, config),
        **({"parts": ["held_out"]} if data_free else {}),
    }
    reads = replace(READS["dataset"], weights=is_own, device=is_own)
    return [*rehearsed, services.build(chain, "dataset", identity, make, reads=reads)]


def refuse_mistakes(request: Request, config: Path, launchers: Launchers) -> None:
    """An engine that isn't where it should be, or text that isn't, before anything slow."""
    refuse_unservable_here(request, config, launchers)
    engine_identity(request, launchers)
    dataset_identity(request, config)


def rehearse_request(services: Services, chain: Chain) -> list[Artifact]:
    """The recipe, from the model's real dimensions, and then its rehearsal on a small twin."""
    config = services.hub.fetch_config(chain.model)

    def assess(out: Path) -> Outcome:
        from quant_pipeline.planning.feasibility import assess

        return assess(chain.request, config)

    def rehearse(out: Path) -> Outcome:
        from quant_pipeline.preflight.rehearsal.rehearse import rehearse

        announce(chain.request.format, "rehearsal", "on a small twin of the model")
        return services.on_device(
            chain, lambda device: rehearse(chain.request, config, out, device, services.launchers)
        )

    spec = services.build(chain, "recipe", {}, assess)
    facts = spec.outcome.facts
    twin_files = (file for pattern in TWIN_FILES for file in config.glob(pattern))
    identity = {
        "files": {file.name: file_digest(file) for file in twin_files},
        **{key: facts[key] for key in ("recipe", "layouts", "unloaded") if key in facts},
        "has_budget": chain.request.has_budget,
        **implied_dtype(config),
        "servers": {
            name: one.identity
            for name, one in installations(chain.request, services.launchers).items()
            if SERVERS[name].serves_twins
        },
    }
    return [spec, services.build(chain, "rehearsal", identity, rehearse, redo=_is_unsettled)]


def _is_unsettled(rehearsal: Outcome) -> bool:
    """Nothing can tell every machine's fault from a model's, and trying again takes seconds."""
    return not rehearsal.passed or server_crashed(rehearsal)
