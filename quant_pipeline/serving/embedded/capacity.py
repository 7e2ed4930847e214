"""Whether the embedded engine can hold a model. `plan` asks too, so this imports no torch."""

from quant_pipeline.devices.gpus import device_kind
from quant_pipeline.devices.memory import device_memory

# The engine unpacks every weight to the source dtype. Beside it, the pipeline holds the
# embeddings, the head and a few sequences' logits.
OVERHEAD_RATIO = 1.25
WORKING_BYTES = {"cpu": 2 * 2**30, "cuda": 10 * 2**30}


def embedded_engine_holds(source_bytes: int, device: str) -> bool:
    """It goes by total memory, so that the verdict doesn't depend on what else is running."""
    return holds(source_bytes, device_kind(device), device_memory(device).total)


def holds(source_bytes: int, kind: str, memory: float) -> bool:
    return OVERHEAD_RATIO * source_bytes + WORKING_BYTES[kind] <= memory
