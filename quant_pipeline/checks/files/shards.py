"""Whether the checkpoint divides among tensor-parallel ranks."""

from collections.abc import Iterator

from quant_pipeline import rules
from quant_pipeline.checks.stored import StoredCheckpoint, decoder_layer
from quant_pipeline.engines.sharding import head_obstacles, shard_obstacle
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
        # On one rank, block FP8 may end in a partial block.
        if not decoder_layer(name) or (tp == 1 and scheme.weights.kind is FP8_BLOCKS):
            continue
        if obstacle := shard_obstacle(
            name, *checkpoint.dimensions(name), scheme.weights.block[1], tp
        ):
            yield RULE.error(name, f"{obstacle.capitalize()}.")
