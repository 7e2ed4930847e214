"""What each engine expects of a checkpoint, and how it is served. Nothing here imports torch."""

from quant_pipeline.engines.contracts.contract import COMPRESSED_TENSORS, MODELOPT, Rejects, Serves
from quant_pipeline.engines.contracts.engine import CONTRACTS, SERVERS, Engine, parse_engine
from quant_pipeline.engines.contracts.gpus import parse_gpu
from quant_pipeline.engines.contracts.serving import (
    engine_aliases,
    engines_serving,
    is_weight_only,
    layout_for,
    refuse_unservable,
    required_exclusions,
    required_placeholders,
    wider_candidate,
)
from quant_pipeline.engines.contracts.sharding import head_obstacles, shard_obstacle

__all__ = [
    "COMPRESSED_TENSORS",
    "CONTRACTS",
    "MODELOPT",
    "SERVERS",
    "Engine",
    "Rejects",
    "Serves",
    "engine_aliases",
    "engines_serving",
    "head_obstacles",
    "is_weight_only",
    "layout_for",
    "parse_engine",
    "parse_gpu",
    "refuse_unservable",
    "required_exclusions",
    "required_placeholders",
    "shard_obstacle",
    "wider_candidate",
]
