"""What each stage measured. Manifests hold these as JSON, so a key can be added but not changed.

A stage that stops early, or doesn't apply, leaves keys out.
"""

from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypedDict, cast

from quant_pipeline.schema.findings import Outcome

# A dataclass, as `asdict` gives it.
Record = dict[str, Any]
Verdict = Literal["ran", "emulated", "contract", "failed"]


class RecipeFacts(TypedDict):
    recipe: Record
    # By engine, as the request names it.
    layouts: dict[str, str]
    layers: list[Record]
    dimensions: Record
    # A digest of the names that transformers never loads, if there are any.
    unloaded: NotRequired[str]
    # The first of those that a server may fail on.
    strays: NotRequired[list[str]]
    # The method by which the source is quantized already.
    released_as: NotRequired[str]


class DatasetFacts(TypedDict, total=False):
    samples: int
    length: int
    tokens: int
    sequences: dict[str, int]
    rows_read: int
    rows_skipped: int
    sources: list[Record]
    # Only for `quant-pipeline data`, and in older manifests. It must never reach a release.
    examples: list[str]
    digest: str
    held_out_digest: str
    # By part, if there are any.
    images: dict[str, int]
    # By part, the tokens that repeat an earlier document's prefix. They are not scored.
    prefix_tokens: dict[str, int]


class CalibrationFacts(TypedDict, total=False):
    # By layer, and by linear.
    fold_error: dict[str, float]
    tokens: dict[str, int]
    # How many linears have the source's own codes.
    kept_as_released: int


class GroupFacts(TypedDict, total=False):
    name: str
    layer: int
    format: str
    weights: int
    gain: float


class SearchFacts(TypedDict, total=False):
    bits: float
    # Each format's share of the weights.
    formats: dict[str, float]
    groups: list[GroupFacts]
    scorer: str
    margin: float
    kl: float
    refitted: bool
    # The "predicted" and the "measured" points.
    curve: dict[str, list[Record]]


class ExportFacts(TypedDict, total=False):
    bits: float
    bytes: int
    source_bytes: int
    layouts: dict[str, str]


class Evidence(TypedDict):
    """How a verdict was reached. Where nothing ran, the release is that of the rules."""

    release: str
    device: str | None
    kernels: str | None


class EngineFacts(TypedDict, total=False):
    verdict: Verdict
    evidence: Evidence
    version: str | None
    layout: str
    serve_command: str
    how_to_run: str
    # Its server died on the unquantized model too.
    crashed: bool
    unverified: str
    # Where the layout rounds inputs otherwise than the plan: how, and the simulated result.
    activations: str
    quality: Record
    # From the embedded engine.
    dtype: str
    tried_dtypes: list[str]
    failing_dtypes: dict[str, str]
    agreement: Record
    weights_distance: float
    original_distance: float
    samples: list[dict[str, str]]
    # From a server.
    server_agreement: Record
    # An emulation's distance from the plan with inputs unrounded, and any server's from our
    # original when it serves the source.
    unrounded_agreement: Record
    original_agreement: Record
    weight_only: bool
    image_answer: str
    load: list[Record]
    original_load: list[Record]
    speed_up: float | None


class LoadTestFacts(TypedDict, total=False):
    quality: Record
    quality_from: Literal["transformers", "simulation"]
    simulated_kl: float
    nearest_kl: float | None
    layer_error: list[float]
    # Of a mixture of experts: the share of the routers' choices that are not the original's.
    routing_changed: float | None
    engines: dict[str, EngineFacts]


class TaskScore(TypedDict):
    metric: str
    items: int
    original: float
    quantized: float
    # Their ratio, and its 95% interval. None if the original scores 0.
    recovery: float | None
    interval: list[float] | None
    # The share of items with another answer.
    flipped: float


class AnswerFacts(TypedDict):
    prompts: int
    most_tokens: int
    # For "original" and "quantized": the mean `tokens`, and the shares `capped` and `looping`.
    original: dict[str, float]
    quantized: dict[str, float]
    # In mean length, as a share of the original's, and its 95% interval.
    increase: float
    interval: list[float]


class TaskFacts(TypedDict, total=False):
    engine: str
    tasks: dict[str, TaskScore]
    answers: AnswerFacts


class GateFacts(TypedDict, total=False):
    # Whether a watch list's gates applied.
    watched: bool


class DeliveryFacts(TypedDict, total=False):
    # Where `output` put the release, and each layout in it.
    url: str
    checkpoints: dict[str, str]


class RehearsalFacts(TypedDict, total=False):
    recipe: Record
    # What each made of the twin.
    engines: dict[str, EngineFacts]


class Facts(TypedDict, total=False):
    """By stage."""

    recipe: RecipeFacts
    rehearsal: RehearsalFacts
    dataset: DatasetFacts
    calibration: CalibrationFacts
    search: SearchFacts
    export: ExportFacts
    load_test: LoadTestFacts
    tasks: TaskFacts
    gates: GateFacts
    delivery: DeliveryFacts


class ReleaseFacts(TypedDict):
    """What a pointer keeps, after `gc` has removed the stages' artifacts."""

    bits: float | None
    bytes: int | None
    source_bytes: int | None
    kl: float | None
    quality: Record
    # The digest of the held-out tokens.
    scored_on: str | None
    engines: dict[str, str]
    evidence: dict[str, Evidence]
    layouts: dict[str, str]
    tasks: dict[str, TaskScore]
    answers: AnswerFacts | None


def facts_of(outcomes: Mapping[str, Outcome]) -> Facts:
    return cast(Facts, {stage: outcome.facts for stage, outcome in outcomes.items()})


def cap_hides_growth(answers: AnswerFacts) -> bool:
    """An answer that is cut off at the cap can't get any longer."""
    return answers["original"]["capped"] > 0.5
