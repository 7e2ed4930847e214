"""How one model and format came out."""

from dataclasses import dataclass, field
from typing import Any, Literal

from quant_pipeline.schema.findings import Finding

Status = Literal["published", "failed", "refused"]


@dataclass(frozen=True)
class Result:
    """One line of `quant-pipeline run --json`. What a run didn't reach is None or empty."""

    model: str
    format: str
    status: Status
    bits: float | None = None
    kl: float | None = None
    # Each layout's folder or s3:// URL.
    checkpoints: dict[str, str] = field(default_factory=dict)
    # Each engine's verdict: "ran", "emulated", "contract" or "failed".
    engines: dict[str, str] = field(default_factory=dict)
    # What each asset took in this run: next to nothing, if its work was reused.
    seconds: dict[str, float] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    revision: str | None = None
    bytes: int | None = None
    source_bytes: int | None = None
    # For each engine, a command that serves the checkpoint.
    serve: dict[str, str] = field(default_factory=dict)
    # For each engine that served it, the figures at each level of concurrency.
    load: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    original_load: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    # For each engine, its peak throughput over the original's.
    speed_up: dict[str, float] = field(default_factory=dict)
    # The folder of the engines' logs.
    logs: str | None = None
    # It passed every check, but no pointer moved: it is a --trial, or not the watched recipe.
    trial: bool = False
    report: str | None = None
    cpu_seconds: dict[str, float] = field(default_factory=dict)
    # The assets that found their work already done.
    reused: list[str] = field(default_factory=list)
    run_id: str | None = None
    # For each engine's verdict: the `release`, the `device` and the `kernels`.
    evidence: dict[str, dict[str, Any]] = field(default_factory=dict)
    # By name: `original`, `quantized`, `recovery`, `interval`, `flipped`, `metric` and `items`.
    tasks: dict[str, dict[str, Any]] = field(default_factory=dict)
    # How the answers' length compares with the original's.
    answers: dict[str, Any] | None = None
    # The share of the routers' choices that are not the original's.
    routing_changed: float | None = None
    # Where --output put the release.
    output: str | None = None
