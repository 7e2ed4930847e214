"""The calibration stage, which fits codes and scales to the weights and calibration data."""

from functools import partial
from pathlib import Path

from quant_pipeline.preflight.needs import Needs, this_machine
from quant_pipeline.process.progress import announce
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.schema.spec import QuantSpec
from quant_pipeline.stages.services import Services
from quant_pipeline.store.artifacts import Artifact
from quant_pipeline.store.chain import Chain


def calibrate_model(services: Services, chain: Chain) -> list[Artifact]:
    request, assessment = chain.request, chain.facts(services.store)["recipe"]
    fields = assessment["recipe"]

    def make(out: Path) -> Outcome:
        from quant_pipeline.calibration.calibrate import calibrate
        from quant_pipeline.data.dataset import load_tokens
        from quant_pipeline.runtime.images import load_images

        config = services.hub.fetch_config(chain.model)
        needs = Needs(assessment, config, this_machine(request.device))
        if finished := len([*out.glob("layer-*.safetensors")]):
            announce(request.format, "resuming", f"after {finished} finished layers")
        else:  # The disk check would be wrong for a resumed run, which has written part already.
            needs.refuse_if_too_large(request, out)
        spec = QuantSpec.from_json(fields)
        source, dataset = services.inputs(chain, "dataset")
        tokens = load_tokens(dataset, "calibration")
        memory = 0 if request.ignore_estimates else needs.peak(request) or 0
        images, held_out = load_images(source, dataset), load_tokens(dataset, "held_out")
        run = partial(calibrate, source, tokens, spec, out, images=images, held_out=held_out)
        return services.on_ranks(chain, run, memory)

    return [services.build(chain, "calibration", {"recipe": fields}, make, resume=True)]
