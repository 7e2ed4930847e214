"""Check that the checkpoint can be sharded across tensor-parallel ranks."""

from collections.abc import Iterator

from quant_pipeline.checkpoint.names import ROW_PARALLEL, experts_name, fused_name
from quant_pipeline.engines.contract import PLAIN_MXFP4, Serves
from quant_pipeline.engines.engine import Engine
from quant_pipeline.engines.sharding import (
    block_obstacle,
    count_obstacles,
    ranks_sharing,
    shard_obstacle,
    width_obstacle,
)
from quant_pipeline.formats.scheme import FP8_BLOCKS
from quant_pipeline.inspector.stored import StoredCheckpoint, decoder_layer
from quant_pipeline.schema import rules
from quant_pipeline.schema.deployment import Deployment
from quant_pipeline.schema.findings import Finding, Severity

RULE = rules.SHARD_GROUPS


def check_shards(checkpoint: StoredCheckpoint, deployment: Deployment) -> Iterator[Finding]:
    for key, reason in count_obstacles(checkpoint.config, deployment).items():
        yield RULE.error(
            f"config.json: {key}",
            f"{reason}.",
            "Use a tensor-parallel size that divides that number.",
        )
    for name, (_, scheme) in checkpoint.known.items():
        # In the mxfp4 layout, engines pad each rank's part of the experts to whole blocks.
        if not decoder_layer(name) or checkpoint.declared.layout == PLAIN_MXFP4:
            continue
        (rows, columns), (down, across) = checkpoint.dimensions(name), scheme.weights.block
        tp = ranks_sharing(name, deployment)
        # Block FP8 may end in a partial block, unless the layer's inputs are sharded across ranks.
        in_groups = (
            tp > 1 and name.endswith(ROW_PARALLEL)
        ) or scheme.weights.kind is not FP8_BLOCKS
        obstacle = shard_obstacle(name, rows, columns, across if in_groups else None, tp)
        if obstacle := obstacle or block_obstacle(checkpoint.config, name, rows, down, tp):
            yield RULE.error(name, f"{obstacle.capitalize()}.")


def check_widths(
    checkpoint: StoredCheckpoint, engine: Engine, deployment: Deployment
) -> Iterator[Finding]:
    """Report layers whose shards are not multiples of the tile size of the engine's kernel."""
    layout = checkpoint.declared.layout
    supports = {s: engine.contract.support(layout, s) for s in checkpoint.declared.schemes}
    for name, (_, scheme) in checkpoint.known.items():
        if not (isinstance(support := supports.get(scheme), Serves) and decoder_layer(name)):
            continue
        (rows, columns), multiple = checkpoint.dimensions(name), support.multiple_for(name)
        tp = ranks_sharing(name, deployment)
        of_inputs = 1 if experts_name(name) else support.input_multiple
        shape = rows, columns, multiple, tp, of_inputs
        if obstacle := width_obstacle(checkpoint.config, name, *shape):
            # A fused matrix may add up to whole tiles although its members don't.
            severity: Severity = (
                "warning" if fused_name(name) and not experts_name(name) else "error"
            )
            yield RULE.finding(severity, name, f"For {engine}, {obstacle} ({support.source}).")
