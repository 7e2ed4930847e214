"""Compute the budget-independent part of a search: sensitivities and the KL curve's two ends."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from quant_pipeline.calibration.codes import Codes
from quant_pipeline.data.dataset import load_tokens
from quant_pipeline.runtime.images import load_images
from quant_pipeline.runtime.ranks import ranks
from quant_pipeline.runtime.reference import Reference
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.runtime.unscored import load_unscored
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.schema.request import Request
from quant_pipeline.search.checks import check_loss, search_checks
from quant_pipeline.search.fisher import Sensitivity, streamed_sensitivity
from quant_pipeline.search.measurements import measure
from quant_pipeline.search.space import Space

SCORES, REFERENCE = "scores.json", "reference.safetensors"


@dataclass(frozen=True)
class Scores:
    loss: float | None
    # For each group, the error that promoting it removes, in the scorer's unit. It can be negative:
    # with one huge activation, FP8's per-tensor scale does worse than FP4's block scales.
    gains: dict[str, float]
    # The measured KL of each search sequence, with no group promoted and with every group promoted
    # that has a positive gain.
    uniform_kls: list[float]
    widest_kls: list[float]


def score(
    request: Request, source: Path, dataset: Path, codes: Path, out: Path, device: str
) -> Outcome:
    model = StreamedModel(
        source, device, images=load_images(source, dataset), unscored=load_unscored(dataset)
    )
    calibrated = Codes(codes, device=device)
    space, tokens = Space(model.inventory, calibrated.spec), load_tokens(dataset, "search")
    if request.scorer == "auto_quantize":
        # Importing ModelOpt takes seconds, which the default scorer shouldn't pay.
        from quant_pipeline.search.auto_quantize import auto_quantize_sensitivity, load_whole_model

        calibration = load_tokens(dataset, "calibration")
        calibration = model.images.text_only(calibration) if model.images else calibration
        sensitivity = auto_quantize_sensitivity(
            load_whole_model(model), model.inventory, calibrated.spec, calibration
        )
    else:
        sensitivity = streamed_sensitivity(model, calibrated, tokens)
    gains = group_gains(space, sensitivity)

    out.mkdir(parents=True, exist_ok=True)
    ends: list[list[float]] = [[], []]
    if not (findings := check_loss(sensitivity.loss, gains)):
        reference = Reference.run(model, tokens)
        if ranks().is_first:
            save_file({"hidden": reference.last}, out / REFERENCE)
        plans = (space.uniform, space.best_within(math.inf, gains))
        ends = [measure(reference, calibrated.with_plan(plan)).sequence_kls for plan in plans]
    if ranks().is_first:
        (out / SCORES).write_text(json.dumps(asdict(Scores(sensitivity.loss, gains, *ends))))
    return Outcome({"scorer": request.scorer}, search_checks(loss_is_finite=findings))


def group_gains(space: Space, sensitivity: Sensitivity) -> dict[str, float]:
    narrow, wide = (
        {
            group.name: sum(damage.get(linear.name, 0.0) for linear in group.members)
            for group in space.groups
        }
        for damage in (sensitivity.damage.get(name, {}) for name in (space.narrow, space.wide))
    )
    return {name: narrow[name] - wide[name] for name in narrow}


def load_scores(folder: Path) -> Scores:
    return Scores(**json.loads((folder / SCORES).read_text()))


def load_reference(model: StreamedModel, tokens: Tensor, folder: Path) -> Reference:
    return Reference(model, tokens, load_file(folder / REFERENCE)["hidden"])
