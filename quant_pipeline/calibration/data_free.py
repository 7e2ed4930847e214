"""Data-free RTN: quantize from the files, a matrix at a time, without running the model."""

from collections import defaultdict
from functools import partial
from itertools import pairwise

import torch

from quant_pipeline.calibration.codes import FittedLayer, Keep, layer_file, write_head
from quant_pipeline.calibration.job import Job
from quant_pipeline.calibration.methods import RTN
from quant_pipeline.calibration.solvers.fitting import fit
from quant_pipeline.formats import Format
from quant_pipeline.formats.hadamard import rotate
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.fs.background import Background
from quant_pipeline.models.decoding import read_plain
from quant_pipeline.models.inventory import Linear
from quant_pipeline.process.progress import track
from quant_pipeline.runtime.finite import refuse_unusable_weights
from quant_pipeline.runtime.ranks import Ranks, acting_as, ranks


def quantize_data_free(job: Job, keep: Keep) -> None:
    """Quantize every layer. The ranks take layers round-robin, and write their own files."""
    group = ranks()
    with acting_as(Ranks()):
        _quantize_layers(
            job,
            range(group.index, job.model.inventory.layer_count, group.count),
            group.is_first,
            keep,
        )


def _quantize_layers(job: Job, layers: range, is_first: bool, keep: Keep) -> None:
    model, spec = job.model, job.spec
    by_layer: dict[int, list[Linear]] = defaultdict(list)
    for linear in map(model.inventory.linears.__getitem__, spec.linears):
        by_layer[linear.layer].append(linear)
    sources = {model.inventory.linears[name].source for name in spec.linears}
    for name in sorted(model.inventory.views.keys() & model.headers.keys() - sources):
        refuse_unusable_weights({name: read_plain(model.headers[name])})
    # An interrupted run may have written some layers already.
    missing = [index for index in layers if not layer_file(job.out, index).exists()]
    following = dict(pairwise(missing))
    with Background() as reader:
        for index in track(missing, "Quantizing") if is_first else missing:
            if index in following:
                reader.submit(partial(model.prefetch, f"{model.layer_name(following[index])}."))
            fitted = quantize_matrices(job, by_layer[index])
            model.refuse_if_changed()
            keep(index, fitted)
            del fitted
    if spec.head and is_first:
        head = model.inventory.head
        write_head(job.out, _quantize_fused(job, [head], spec.scheme(spec.head), None)[head.name])
        model.refuse_if_changed()


def quantize_matrices(job: Job, linears: list[Linear]) -> FittedLayer:
    """Quantize the linear layers of one decoder layer by RTN.

    The members of a fused matrix are read together if they share a global scale.
    """
    formats = job.formats(job.plans[0], {linear.name for linear in linears})
    prequantized, matrices = job.prequantized_codes(linears, job.plans[0]), defaultdict(list)
    for linear in (linear for linear in linears if linear.name not in prequantized):
        is_shared = formats[linear.name].weights.global_scale
        matrices[linear.fused if is_shared else linear.name].append(linear)
    with acting_as(Ranks()):
        quantized = [
            _quantize_fused(job, members, formats[members[0].name], job.spec.rotate)
            for members in matrices.values()
        ]
    facts = {"fold_error": {}, "tokens": {}, "kept_as_released": len(prequantized)}
    return FittedLayer([*quantized, prequantized], {}, {}, {}, facts)


def _quantize_fused(
    job: Job, linears: list[Linear], format: Format, rotation: int | None
) -> dict[str, QuantizedWeight]:
    weights = {linear.weight: job.model.weight(linear) for linear in linears}
    refuse_unusable_weights(weights)
    matrix = torch.cat([*weights.values()]) if len(linears) > 1 else weights[linears[0].weight]
    matrix = rotate(matrix.float(), rotation) if rotation else matrix
    return fit([linears], matrix[None], None, None, format, RTN)
