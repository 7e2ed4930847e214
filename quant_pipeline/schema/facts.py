"""The types of the facts, which are what each stage measured.

Manifests store them as JSON, so a key can be added but not changed. A stage that stops early, or
doesn't apply, omits keys.
"""

from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypedDict, cast

from quant_pipeline.schema.findings import Outcome

# A dataclass that `asdict` has converted.
Record = dict[str, Any]
Verdict = Literal["ran", "emulated", "loaded", "contract", "failed"]


class RecipeFacts(TypedDict):
    recipe: Record
    # Each engine's layout, keyed by the engine as the request names it.
    layouts: dict[str, str]
    layers: list[Record]
    dimensions: Record
    # A digest of the names of the tensors that transformers never loads, if there are any.
    unloaded: NotRequired[str]
    # The first few unloaded tensors that a server may fail on.
    strays: NotRequired[list[str]]
    # The `quant_method` of a pre-quantized source.
    released_as: NotRequired[str]
    # The bytes by which its config says that it is smaller than its dequantized weights.
    released_savings: NotRequired[int]


class DatasetFacts(TypedDict, total=False):
    samples: int
    length: int
    tokens: int
    sequences: dict[str, int]
    rows_read: int
    rows_skipped: int
    sources: list[Record]
    # Sample documents, only for `quant-pipeline data` and in older manifests. They are the user's
    # data, so they must never reach a release.
    examples: list[str]
    digest: str
    held_out_digest: str
    # Only for `compare`: the number of the document that each held-out sequence comes from.
    documents: list[int]
    # The number of images in each part of the data (calibration, held-out), if there are any.
    images: dict[str, int]
    # For each part, the number of tokens that repeat an earlier document's prefix. Those tokens are
    # not scored.
    prefix_tokens: dict[str, int]


class CalibrationFacts(TypedDict, total=False):
    # How much folding changed each decoder layer's output, and how many calibration tokens reached
    # each linear layer.
    fold_error: dict[str, float]
    tokens: dict[str, int]
    # The number of linear layers that keep a pre-quantized source's own codes.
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
    # The curve of KL against bits, as "predicted" and "measured" points.
    curve: dict[str, list[Record]]


class ExportFacts(TypedDict, total=False):
    bits: float
    # For a mixture of experts, the mean bits of the weights that one token reads.
    active_bits: float
    bytes: int
    source_bytes: int
    layouts: dict[str, str]


class Evidence(TypedDict):
    """How a verdict was reached.

    `release` is the engine's version or, if no engine ran, the version that its rules describe.
    """

    release: str
    device: str | None
    kernels: str | None


class ToolCallFacts(TypedDict):
    # The number of requests with an expected call, and the shares of them whose call still parses
    # and still names that function.
    calls: int
    parse: float
    same_function: float
    # Whose calls were expected: the original's, or those that the requests were written for.
    against: Literal["original", "requests"]


class PositionKl(TypedDict):
    start: int
    end: int
    kl: float
    # For a long sequence, the KL of the same tokens in sequences of the data's own length.
    short_kl: NotRequired[float]


class EngineFacts(TypedDict, total=False):
    verdict: Verdict
    evidence: Evidence
    version: str | None
    layout: str
    serve_command: str
    how_to_run: str
    # Whether the server crashed on the unquantized model too.
    crashed: bool
    unverified: str
    # Set if the layout quantizes activations differently from the plan: a description of how, and
    # the quality that a simulation of it gives.
    activations: str
    quality: Record
    tool_calls: ToolCallFacts
    # These are measured on the embedded engine (transformers).
    dtype: str
    tried_dtypes: list[str]
    failing_dtypes: dict[str, str]
    agreement: Record
    weights_distance: float
    original_distance: float
    samples: list[dict[str, str]]
    # The rest are measured on a server.
    server_agreement: Record
    # The first is an emulation's distance from the calibrated model with activation quantization
    # off. The second is the distance between a server and our reference on the unquantized source.
    unrounded_agreement: Record
    original_agreement: Record
    # With speculative decoding: the tokens accepted for each draft, and an emulation's distance
    # from our own draft.
    accepted_per_draft: float
    draft_distance: Record
    weight_only: bool
    image_answer: str
    load: list[Record]
    original_load: list[Record]
    speed_up: float | None
    served_adapters: bool


class AdapterFacts(TypedDict):
    name: str
    # The KL with the adapter on both models, and the KL by which it moves the original.
    kl: float
    effect: float
    # Whether it was converted for a folded export, and so is part of the release.
    converted: bool


class LoadTestFacts(TypedDict, total=False):
    quality: Record
    quality_from: Literal["transformers", "simulation"]
    simulated_kl: float
    nearest_kl: float | None
    layer_error: list[float]
    kl_by_position: list[PositionKl]
    # For a mixture of experts, the share of routing choices that differ from the original's.
    routing_changed: float | None
    # How often the MTP layer's draft is the model's own choice, in the export and in the original,
    # and the KL between the two drafts.
    draft_agreement: float
    original_draft_agreement: float
    draft_kl: float
    engines: dict[str, EngineFacts]
    adapters: list[AdapterFacts]


class TaskScore(TypedDict):
    metric: str
    items: int
    original: float
    quantized: float
    # The quantized score over the original's, and its 95% interval. None if the original scores 0.
    recovery: float | None
    interval: list[float] | None
    # The share of items on which the two models' answers differ.
    flipped: float
    # How both models were prompted. Empty `sampling` means the task's own settings.
    chat_template: NotRequired[bool]
    sampling: NotRequired[dict[str, Any]]
    repeats: NotRequired[int]


class AnswerFacts(TypedDict):
    prompts: int
    most_tokens: int
    # For "original" and "quantized": the mean `tokens`, and the shares `capped` and `looping`.
    original: dict[str, float]
    quantized: dict[str, float]
    # The relative increase in the mean answer length, and its 95% interval.
    increase: float
    interval: list[float]


class TaskFacts(TypedDict, total=False):
    engine: str
    tasks: dict[str, TaskScore]
    answers: AnswerFacts


class Replaced(TypedDict):
    """The release that was current until a run published another."""

    number: int
    bits: float
    kl: float
    # How the run's revision and recipe differ from that release's.
    changes: list[str]


class GateFacts(TypedDict, total=False):
    # Whether a watch list's gates applied.
    watched: bool
    replaces: Replaced


class DeliveryFacts(TypedDict, total=False):
    # Where `--output` put the release, and where each layout is within it.
    url: str
    checkpoints: dict[str, str]


class RehearsalFacts(TypedDict, total=False):
    recipe: Record
    # Each engine's results on the twin.
    engines: dict[str, EngineFacts]


class Facts(TypedDict, total=False):
    """The facts of a whole run, keyed by stage."""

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
    """The facts that a pointer keeps, so that they survive `gc` removing the stages' artifacts."""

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
    """Return whether most of the original's answers already reach the token limit.

    Such answers can't get any longer, so an increase in length would not show.
    """
    return answers["original"]["capped"] > 0.5
