"""Data-free RTN: quantize from the files, without running the model."""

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
from quant_pipeline.runtime.finite import is_finite, refuse_unusable_weights
from quant_pipeline.runtime.ranks import Ranks, acting_as, ranks
from quant_pipeline.runtime.stacks import stack_slices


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
        write_head(job.out, _quantize_fused(job, [[head]], spec.scheme(spec.head), None)[head.name])
        model.refuse_if_changed()


def quantize_matrices(job: Job, linears: list[Linear]) -> FittedLayer:
    """Quantize the linear layers of one decoder layer by RTN.

    The members of a fused matrix are read together if they share a global scale, and experts are
    read and quantized in stacks.
    """
    formats = job.formats(job.plans[0], {linear.name for linear in linears})
    prequantized, matrices = job.prequantized_codes(linears, job.plans[0]), defaultdict(list)
    for linear in (linear for linear in linears if linear.name not in prequantized):
        # An expert's gate and up projections may also be stored as one matrix.
        is_shared = formats[linear.name].weights.global_scale or linear.expert is not None
        matrices[linear.fused if is_shared else linear.name].append(linear)
    alike = defaultdict(list)
    for members in matrices.values():
        alike[formats[members[0].name], *((x.role, x.rows, x.columns) for x in members)].append(
            members
        )
    quantized = []
    with acting_as(Ranks()):
        for groups in alike.values():
            format = formats[groups[0][0].name]
            size = sum(linear.rows * linear.columns for linear in groups[0])
            for part in stack_slices(len(groups), size, job.model.device):
                quantized.append(_quantize_fused(job, groups[part], format, job.spec.rotate))
    facts = {"fold_error": {}, "tokens": {}, "kept_as_released": len(prequantized)}
    return FittedLayer([*quantized, prequantized], {}, {}, {}, facts)


def _quantize_fused(
    job: Job, groups: list[list[Linear]], format: Format, rotation: int | None
) -> dict[str, QuantizedWeight]:
    """Quantize one fused matrix, or the same one of several experts."""
    model, linears = job.model, [linear for group in groups for linear in group]
    if len(groups) > 1 and len({linear.rows for linear in linears}) == 1:
        stack = model.stack(linears).to(model.inventory.dtype)
    else:
        weights = [*map(model.weight, linears)]
        stack = torch.cat(weights) if len(weights) > 1 else weights[0]
        del weights
    if not is_finite(stack):
        refuse_unusable_weights({linear.weight: model.weight(linear) for linear in linears})
    stack = stack.reshape(len(groups), -1, stack.shape[-1])
    return fit(
        groups, rotate(stack.float(), rotation) if rotation else stack, None, None, format, RTN
    )
