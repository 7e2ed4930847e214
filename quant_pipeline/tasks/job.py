"""The evaluation process's input and output, both of which travel as JSON."""

from dataclasses import dataclass, field
from typing import TypedDict


@dataclass(frozen=True)
class Job:
    tasks: list[str]
    task_path: str | None
    limit: int | None
    # The tasks as they were when the cache key was computed. The worker refuses if they have
    # changed.
    listed: dict[str, "Listed"] = field(default_factory=dict)
    # The model's folder. If it is None, the tasks are only described.
    folder: str | None = None
    trust_remote_code: bool = False
    context: int = 0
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


class Item(TypedDict):
    score: float
    # Hashes of the chosen or extracted answer, and of the model's raw response.
    answer: str
    response: str


class Answer(TypedDict):
    tokens: int
    capped: bool
    looping: bool


class Scored(TypedDict):
    tasks: dict[str, list[Item]]
    answers: list[Answer]
