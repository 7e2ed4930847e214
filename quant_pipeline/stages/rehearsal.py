"""The rehearsal stage, which finds out whether a request can work before fetching any weights."""

from pathlib import Path

from quant_pipeline.checkpoint.adapter import CONFIG, WEIGHTS
from quant_pipeline.checkpoint.files import implied_dtype
from quant_pipeline.fs.digests import file_digest
from quant_pipeline.loadtest.transient import server_crashed
from quant_pipeline.preflight.mistakes import refuse_mistakes
from quant_pipeline.preflight.servers import server_shortages
from quant_pipeline.process.context import set_to
from quant_pipeline.process.progress import announce, subject
from quant_pipeline.release.publish import refuse_unusable_output
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.schema.request import Request
from quant_pipeline.serving.selection import installations
from quant_pipeline.stages.services import Services
from quant_pipeline.stages.tasks import prepare_tasks
from quant_pipeline.store.artifacts import Artifact
from quant_pipeline.store.chain import Chain
from quant_pipeline.tasks.evaluate import list_tasks

# The source files from which the twin is built.
TWIN_FILES = ("config.json", "preprocessor_config.json", "*.py")


def check_request(services: Services, chain: Chain) -> list[Artifact]:
    """Refuse a request that can't work, starting with the quickest checks, and rehearse it."""
    request, config = chain.request, services.hub.fetch_config(chain.model)
    if request.engine_reason:
        announce(request.format, f"for {request.engine[0]}", request.engine_reason)
    if request.calibration_reason:
        announce(request.format, "calibration data", request.calibration_reason)
    if request.like:
        announce(request.format, f"like {request.like}", request.spelled_out)
    refuse_mistakes(request, config, services.launchers)
    tasks = list_tasks(request, config)
    entry = services.watchlist.entry_for(request.model, request.format)
    refuse_unusable_output(services.store, request, entry)
    assessment = assess_request(services, chain)
    rehearsal = rehearse_request(services, chain, assessment)
    artifacts = [assessment, rehearsal]
    if not rehearsal.outcome.passed:
        return artifacts
    # Show warnings now, while there is still time to stop the run and correct the request.
    for finding in assessment.outcome.findings:
        if finding.severity == "warning":
            announce(request.format, "warning", f"{finding.subject}: {finding.message}")
    chain = chain.extended(artifacts)
    facts = chain.facts(services.store)["recipe"]
    for shortage in server_shortages(request, facts, services.launchers):
        raise shortage
    return artifacts + prepare_tasks(services, chain, tasks)


def assess_request(services: Services, chain: Chain) -> Artifact:
    """Derive the quantization spec from the model's dimensions."""
    config = services.hub.fetch_config(chain.model)

    def assess(out: Path) -> Outcome:
        from quant_pipeline.planning.feasibility import assess

        return assess(chain.request, config)

    return services.build(chain, "recipe", {}, assess)


def rehearse_request(services: Services, chain: Chain, assessment: Artifact) -> Artifact:
    """Rehearse the assessment's quantization spec on a small twin."""
    config = services.hub.fetch_config(chain.model)

    def rehearse(out: Path) -> Outcome:
        from quant_pipeline.preflight.rehearsal.rehearse import rehearse

        announce(chain.request.format, "rehearsal", "on a small twin of the model")
        with set_to(subject, "the rehearsal's twin"):
            return services.on_device(
                chain,
                lambda device: rehearse(chain.request, config, out, device, services.launchers),
            )

    facts = assessment.outcome.facts
    twin_files = (file for pattern in TWIN_FILES for file in config.glob(pattern))
    identity = {
        "files": {file.name: file_digest(file) for file in twin_files},
        **{key: facts[key] for key in ("recipe", "layouts", "unloaded") if key in facts},
        "has_budget": chain.request.has_budget,
        **implied_dtype(config),
        **adapters_identity(chain.request),
        "servers": {
            name: installation.identity
            for name, installation in installations(chain.request, services.launchers).items()
            if installation.serves_twins or installation.has_loader_probe
        },
    }
    return services.build(chain, "rehearsal", identity, rehearse, redo=_needs_retry)


def adapters_identity(request: Request) -> dict[str, list[list[str]]]:
    """Identify the adapters by their files, and by their paths, which the serve command holds."""
    digests = [
        [folder, *(file_digest(Path(folder, name)) for name in (CONFIG, WEIGHTS))]
        for folder in request.adapter
    ]
    return {"adapters": digests} if digests else {}


def _needs_retry(rehearsal: Outcome) -> bool:
    """Retry any stored failure, since the machine may have caused it and a retry takes seconds."""
    return not rehearsal.passed or server_crashed(rehearsal)
