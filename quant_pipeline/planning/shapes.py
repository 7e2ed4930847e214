"""Check whether a linear layer's shape suits a format, on every engine and tensor-parallel rank."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from quant_pipeline.checkpoint.config import Config
from quant_pipeline.checkpoint.names import in_first_expert
from quant_pipeline.engines.contract import Serves
from quant_pipeline.engines.engine import parse_engine
from quant_pipeline.engines.serving import supports
from quant_pipeline.engines.sharding import (
    block_obstacle,
    ranks_sharing,
    shard_obstacle,
    width_obstacle,
)
from quant_pipeline.formats import FORMATS, MXFP4A16
from quant_pipeline.formats.scheme import Quantizer
from quant_pipeline.models.inventory import Linear
from quant_pipeline.schema.deployment import Deployment
from quant_pipeline.schema.request import Request
from quant_pipeline.schema.spec import QuantSpec

INT4_GROUPS = (128, 64, 32)
# Engines are known to take a partial block of rows only in this layer. It comes last in its fused
# group, every rank holds all of it, and DeepSeek ships it so.
PARTIAL_BLOCKS = (".kv_a_proj_with_mqa",)


def int4_group(request: Request, linears: list[Linear], source_groups: Collection[int] = ()) -> int:
    """Choose the group size that fits the most weights. Prefer the source's, then the largest."""
    accepted = [parse_engine(engine).contract.int4_groups for engine in request.engine]
    groups = [size for size in INT4_GROUPS if all(size in sizes or not sizes for sizes in accepted)]

    def weights_that_fit(size: int) -> int:
        unfit = uneven(linears, size, request.deployment)
        return sum(linear.rows * linear.columns for linear in linears if linear.name not in unfit)

    return max(groups, key=lambda size: (weights_that_fit(size), size in source_groups))


def uneven(linears: Iterable[Linear], block: int | None, deployment: Deployment) -> dict[str, str]:
    """Return the linear layers whose inputs don't shard into whole blocks, each with the reason."""
    reasons = (
        (x, shard_obstacle(x.name, x.rows, x.columns, block, ranks_sharing(x.name, deployment)))
        for x in linears
    )
    return {linear.name: reason for linear, reason in reasons if reason}


def misfit(
    linear: Linear, quantizer: Quantizer, kernels: Sequence[Serves], config: Config, tp: int
) -> str | None:
    """Return why the linear layer's shape does not suit the quantizer or the `kernels`, or None."""
    name, rows, columns, (down, across) = linear.name, linear.rows, linear.columns, quantizer.block
    if reason := shard_obstacle(name, rows, columns, across, tp):
        return reason
    may_be_partial = name.endswith(PARTIAL_BLOCKS) and all(k.partial_blocks for k in kernels)
    if rows % (down or 1) and not may_be_partial:
        return f"its {rows} outputs do not make whole blocks of {down}"
    if quantizer.is_integer and rows % 2:
        return f"its {rows} outputs cannot be packed in pairs"
    multiple = max((kernel.multiple_for(name) for kernel in kernels), default=1)
    reason = block_obstacle(config, name, rows, down, tp)
    return reason or width_obstacle(config, name, rows, columns, multiple, tp)


def misfits(
    spec: QuantSpec,
    linears: list[Linear],
    layouts: Mapping[str, str],
    config: Config,
    deployment: Deployment,
) -> dict[str, str]:
    formats = spec.schemes(spec.plan())
    kernels = {name: supports(layouts, FORMATS[name]) for name in spec.formats}
    # A layer's experts have one shape, so only the first is examined.
    reasons: dict[object, str | None] = {}
    unfit = {}
    for linear in linears:
        format = formats[linear.name]
        kind = in_first_expert(linear.name), linear.rows, linear.columns, format.name
        if kind not in reasons:
            # Engines pad each rank's part of such experts to whole blocks.
            tp = 1 if format is MXFP4A16 else ranks_sharing(linear.name, deployment)
            reasons[kind] = misfit(linear, format.weights, kernels[format.name], config, tp)
        if reason := reasons[kind]:
            unfit[linear.name] = reason
    return unfit
