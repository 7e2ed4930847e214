"""The result of a run for one model and format."""

from dataclasses import dataclass, field
from typing import Any, Literal

from quant_pipeline.schema.findings import Finding

Status = Literal["published", "failed", "refused"]


@dataclass(frozen=True)
class Result:
    """One line of `quant-pipeline run --json`. Fields the run didn't reach are None or empty."""

    model: str
    format: str
    status: Status
    bits: float | None = None
    kl: float | None = None
    # Each layout's folder or s3:// URL.
    checkpoints: dict[str, str] = field(default_factory=dict)
    # Each engine's verdict: "ran", "emulated", "loaded", "contract" or "failed".
    engines: dict[str, str] = field(default_factory=dict)
    # Each asset's wall time in this run, which is close to zero if cached work was reused.
    seconds: dict[str, float] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    revision: str | None = None
    bytes: int | None = None
    source_bytes: int | None = None
    # For each engine, a command that serves the checkpoint.
    serve: dict[str, str] = field(default_factory=dict)
    # For each engine that served the checkpoint, latency and throughput at each concurrency.
    load: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    original_load: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    # For each engine, the checkpoint's peak throughput per GPU, divided by the original's.
    speed_up: dict[str, float] = field(default_factory=dict)
    # The folder of the engines' logs.
    logs: str | None = None
    # Whether the run passed every check but moved no pointer, because of --trial or because its
    # options differ from the watch list's.
    trial: bool = False
    report: str | None = None
    cpu_seconds: dict[str, float] = field(default_factory=dict)
    # The assets whose results were found in the store.
    reused: list[str] = field(default_factory=list)
    run_id: str | None = None
    # The evidence for each engine's verdict: `release` (its version), `device` and `kernels`.
    evidence: dict[str, dict[str, Any]] = field(default_factory=dict)
    # For each task: `original`, `quantized`, `recovery`, `interval`, `flipped`, `metric`, `items`.
    tasks: dict[str, dict[str, Any]] = field(default_factory=dict)
    # How the answers' length compares with the original's.
    answers: dict[str, Any] | None = None
    # The share of expert routing choices that differ from the original's.
    routing_changed: float | None = None
    # Where --output put the release.
    output: str | None = None
    # How often the MTP layer's draft is the model's own choice, in the export and in the original.
    draft_agreement: float | None = None
    original_draft_agreement: float | None = None
    # The release that this one replaced: its `number`, `bits` and `kl`, and the run's `changes`.
    replaces: dict[str, Any] | None = None
    # The KL in each range of positions: `start`, `end`, `kl`, and on a long sequence `short_kl`.
    kl_by_position: list[dict[str, Any]] = field(default_factory=list)
    # For each engine that generated tool calls: `calls`, `parse`, `same_function` and `against`.
    tool_calls: dict[str, dict[str, Any]] = field(default_factory=dict)
