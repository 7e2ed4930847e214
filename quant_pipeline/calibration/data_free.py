"""Nearest rounding straight from the files, a matrix at a time. The model is never run."""

from collections import defaultdict
from itertools import chain

import torch

from quant_pipeline.calibration.codes import layer_file, write_head, write_layer
from quant_pipeline.calibration.fitting import fit
from quant_pipeline.calibration.job import Job
from quant_pipeline.calibration.methods import RTN
from quant_pipeline.formats import Format
from quant_pipeline.formats.hadamard import rotate
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.models.decoding import read_plain
from quant_pipeline.models.finite import refuse_unusable_weights
from quant_pipeline.models.inventory import Linear
from quant_pipeline.progress import track


def round_weights(job: Job) -> None:
    model, recipe = job.model, job.recipe
    formats = recipe.schemes(recipe.plan())
    # By layer. The members of a fused matrix are read together if they share a global scale.
    matrices: dict[int, dict[str, list[Linear]]] = defaultdict(lambda: defaultdict(list))
    for linear in map(model.inventory.linears.__getitem__, recipe.linears):
        is_shared = formats[linear.name].weights.global_scale
        matrices[linear.layer][linear.fused if is_shared else linear.name].append(linear)
    sources = {model.inventory.linears[name].source for name in recipe.linears}
    for name in sorted(model.inventory.views.keys() & model.headers.keys() - sources):
        refuse_unusable_weights({name: read_plain(model.headers[name])})
    for index in track(range(model.inventory.layer_count), "Rounding"):
        if (file := layer_file(job.out, index)).exists():  # From a run that was interrupted.
            continue
        kept = job.released([*chain(*matrices[index].values())], job.plans[0])
        candidates = [
            _round(job, linears, formats[linears[0].name], recipe.rotate)
            for linears in matrices[index].values()
            if linears[0].name not in kept
        ]
        model.refuse_if_changed()
        facts = {"fold_error": {}, "tokens": {}, "kept_as_released": len(kept)}
        write_layer(file, [*candidates, kept], {}, {}, {}, facts)
    if recipe.head:
        head = model.inventory.head
        write_head(job.out, _round(job, [head], recipe.scheme(recipe.head), None)[head.name])
        model.refuse_if_changed()


def _round(
    job: Job, linears: list[Linear], format: Format, rotation: int | None
) -> dict[str, QuantizedWeight]:
    weights = {linear.weight: job.model.weight(linear) for linear in linears}
    refuse_unusable_weights(weights)
    matrix = torch.cat([*weights.values()]) if len(linears) > 1 else weights[linears[0].weight]
    matrix = rotate(matrix.float(), rotation) if rotation else matrix
    return fit([linears], matrix[None], None, None, format, RTN)
