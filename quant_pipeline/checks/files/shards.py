"""Whether the checkpoint divides among tensor-parallel ranks."""

from collections.abc import Iterator

from quant_pipeline import rules
from quant_pipeline.checkpoint.names import ROW_PARALLEL
from quant_pipeline.checks.stored import StoredCheckpoint, decoder_layer
from quant_pipeline.engines.sharding import block_obstacle, head_obstacles, shard_obstacle
from quant_pipeline.findings import Finding
from quant_pipeline.formats.scheme import (
    FP8_BLOCKS,
)

RULE = rules.SHARD_GROUPS


def check_shards(checkpoint: StoredCheckpoint, tp: int) -> Iterator[Finding]:
    for key, reason in head_obstacles(checkpoint.config, tp).items():
        yield RULE.error(
            f"config.json: {key}", f"{reason}.", "Use a parallel size that divides it."
        )
    for name, (_, scheme) in checkpoint.known.items():
        if not decoder_layer(name):
            continue
        (rows, columns), (down, across) = checkpoint.dimensions(name), scheme.weights.block
        # Block FP8 may end in a partial block, unless its inputs are cut between ranks.
        is_cut = (tp > 1 and name.endswith(ROW_PARALLEL)) or scheme.weights.kind is not FP8_BLOCKS
        obstacle = shard_obstacle(name, rows, columns, across if is_cut else None, tp)
        if obstacle := obstacle or block_obstacle(checkpoint.config, name, rows, down, tp):
            yield RULE.error(name, f"{obstacle.capitalize()}.")
