"""The evaluation process's input and output, both of which travel as JSON."""

from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict

# The timeout for one request to a server, which may generate a whole context of tokens.
REQUEST_TIMEOUT_SECONDS = 4 * 3600

# The name of a task, and the number of one of its items.
ItemId = tuple[str, int]


@dataclass(frozen=True)
class Job:
    tasks: list[str]
    task_path: str | None
    limit: int | None
    # The tasks as they were when the cache key was computed. The worker refuses if they have
    # changed.
    listed: dict[str, "Listed"] = field(default_factory=dict)
    # The model's folder. If it is None, the tasks are only described, and their prompts are
    # measured with the tokenizer in `original`, if that is given.
    folder: str | None = None
    original: str | None = None
    trust_remote_code: bool = False
    # Whether prompts go through the chat template, and the settings that replace each task's.
    chat: bool = False
    sampling: dict[str, Any] = field(default_factory=dict)
    repeats: int = 1
    # The deployment's context, and the tokens for reasoning on top of a task's own cap.
    context: int = 1 << 20
    reasoning_tokens: int = 0
    # With a port, a server on loopback holds the model. Otherwise the worker loads it with the
    # transformers class `loader`, as the embedded engine does.
    port: int | None = None
    concurrency: int = 1
    loader: str | None = None
    device: str = "cpu"
    threads: int = 1
    # The prompts to answer, as token ids, and the token limit for each answer.
    prompts: list[list[int]] = field(default_factory=list)
    answer_tokens: int = 0


class Listed(TypedDict):
    """A task, or a group that is scored as one."""

    metric: str
    items: int
    # A hash of the task's definition and code, and of every item's row, prompt and target.
    digest: str
    needs_log_probabilities: bool
    generates: bool
    # The rest depend on the original model. `settings` has the fields of `Job` that it decides,
    # so that every checkpoint is prompted alike.
    settings: NotRequired[dict[str, Any]]
    # The longest prompt with its answer, and the items that are left out as they don't fit.
    tokens: NotRequired[int]
    too_long: NotRequired[list[ItemId]]


class Item(TypedDict):
    # The mean over the item's samples.
    score: float
    # Hashes of the most common chosen or extracted answer, and of the model's raw responses.
    answer: str
    response: str
    # The share of the samples that reached the cap while still reasoning.
    unfinished: NotRequired[float]


class Answer(TypedDict):
    tokens: int
    capped: bool
    looping: bool


class Measured(TypedDict):
    """What the worker writes. A task has its items under each of its `metric,filter` labels."""

    tasks: dict[str, dict[str, list[Item]]]
    answers: list[Answer]


class Scored(TypedDict):
    """A model's results under the one label that counts for each task."""

    tasks: dict[str, list[Item]]
    metrics: NotRequired[dict[str, str]]
    answers: list[Answer]
