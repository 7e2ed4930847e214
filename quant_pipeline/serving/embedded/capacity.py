"""Decide whether a model fits the embedded engine, without importing torch."""

from quant_pipeline.devices.gpus import device_kind
from quant_pipeline.devices.memory import device_memory

# The engine dequantizes every weight to the source dtype. At the same time, the pipeline holds the
# embeddings, the head and a few sequences' logits.
OVERHEAD_RATIO = 1.25
WORKING_BYTES = {"cpu": 2 * 2**30, "cuda": 10 * 2**30}


def embedded_engine_holds(source_bytes: int, device: str) -> bool:
    """Return whether the model fits in total memory, so that other programs can't change that."""
    return holds(source_bytes, device_kind(device), device_memory(device).total)


def holds(source_bytes: int, kind: str, memory: float) -> bool:
    return OVERHEAD_RATIO * source_bytes + WORKING_BYTES[kind] <= memory
