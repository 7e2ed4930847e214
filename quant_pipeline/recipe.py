"""What calibration is asked to do, once a request has met a model and its engines."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    format: str
    method: str
    # Checkpoint names of the linear layers to quantize. Fused groups are in or out as a whole.
    linears: tuple[str, ...]
    # With a budget: the format that a group may be widened to, or "source".
    wider: str | None = None
    int4_group: int = 128
    rotate: int | None = None
    kv_cache: bool = False
