"""The data stage, which tokenizes the calibration data and the held-out data."""

from dataclasses import replace
from pathlib import Path

from quant_pipeline.data.dataset import (
    build_dataset,
    dataset_identity,
    generates_own_data,
    refuse_oversized_generation,
)
from quant_pipeline.fs.digests import file_digest
from quant_pipeline.preflight.needs import Needs, this_machine
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.schema.spec import QuantSpec
from quant_pipeline.stages.keys import READS
from quant_pipeline.stages.services import Services
from quant_pipeline.store.artifacts import Artifact
from quant_pipeline.store.chain import Chain


def prepare_dataset(services: Services, chain: Chain) -> list[Artifact]:
    """Build the token ids. The weights are fetched only if the model generates its own data."""
    request, config = chain.request, services.hub.fetch_config(chain.model)
    facts = chain.facts(services.store)["recipe"]
    data_free = QuantSpec.from_json(facts["recipe"]).data_free
    is_generated = generates_own_data(request, data_free)

    def make(out: Path) -> Outcome:
        if not is_generated:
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
    reads = replace(READS["dataset"], weights=is_generated, device=is_generated)
    return [services.build(chain, "dataset", identity, make, reads=reads)]
