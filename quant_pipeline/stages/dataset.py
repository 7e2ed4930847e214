"""The first stage: find out whether the request can work, then gather its tokens."""

from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from quant_pipeline import calibration, data, engines, export, rehearsal, search
from quant_pipeline.data.dataset import dataset_identity
from quant_pipeline.engines.launch import engine_identity
from quant_pipeline.findings import Outcome
from quant_pipeline.stages.chain import Chain
from quant_pipeline.stages.services import Services
from quant_pipeline.store.artifacts import Artifact
from quant_pipeline.store.digests import file_digest

LIBRARIES = ("torch", "transformers", "compressed-tensors", "nvidia-modelopt")
RECIPE_OPTIONS = ("format", "method", "engine", "kv_cache", "rotate", "tp", "gpu", "exclude")


def prepare_dataset(services: Services, chain: Chain) -> list[Artifact]:
    """No weights are fetched until the rehearsal has passed."""
    # Both of these refuse a mistake at once, so they go before anything slow.
    engine_identity(chain.request, services.launchers)
    text = dataset_identity(chain.request, services.hub.fetch_config(chain.model))

    rehearsed = rehearse_request(services, chain)
    if not rehearsed[-1].outcome.passed:
        return rehearsed

    def make(out: Path) -> Outcome:
        from quant_pipeline.data.dataset import build_dataset

        (source,) = services.inputs(chain)
        return services.on_device(
            chain, lambda device: build_dataset(chain.request, source, out, device)
        )

    # The format is not in the key, so the formats share one set of tokens.
    identity = {"version": data.VERSION, "model": chain.content, "text": text}
    return [*rehearsed, services.store.build("dataset", identity, make, resume=False)]


def rehearse_request(services: Services, chain: Chain) -> list[Artifact]:
    """The recipe, from the model's real dimensions, and then its rehearsal on a small twin."""
    config = services.hub.fetch_config(chain.model)

    def make_recipe(out: Path) -> Outcome:
        from quant_pipeline.rehearsal.feasibility import make_recipe

        return Outcome({"recipe": asdict(make_recipe(chain.request, config))})

    def rehearse(out: Path) -> Outcome:
        from quant_pipeline.rehearsal.rehearse import rehearse

        return services.on_device(
            chain, lambda device: rehearse(chain.request, config, out, device)
        )

    identity = {
        "version": rehearsal.VERSION,
        "model": chain.content,
        **chain.options(*RECIPE_OPTIONS, "bits", "max_kl", "scorer", "trust_remote_code"),
    }
    recipe = services.store.build("recipe", identity, make_recipe, resume=False)
    # Neither the weights nor the size of the budget is in the key, so neither rehearses again.
    identity = {
        "versions": [stage.VERSION for stage in (rehearsal, calibration, search, export, engines)],
        "libraries": {library: version(library) for library in LIBRARIES},
        "config": file_digest(config / "config.json"),
        "recipe": recipe.outcome.facts["recipe"],
        **chain.options("engine", "gpu", "tp", "scorer"),
    }
    return [recipe, services.store.build("rehearsal", identity, rehearse, resume=False)]
