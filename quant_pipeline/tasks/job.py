"""What the evaluation's process is asked to do, and what it hands back, both as JSON."""

from dataclasses import dataclass, field
from typing import TypedDict


@dataclass(frozen=True)
class Job:
    tasks: list[str]
    task_path: str | None
    limit: int | None
    # The tasks as they were listed for the key under which the scores will be stored.
    listed: dict[str, "Listed"] = field(default_factory=dict)
    # The model. With none, the tasks are only described.
    folder: str | None = None
    trust_remote_code: bool = False
    context: int = 0
    # A server on loopback has it, or else it is loaded with `loader`, as the embedded engine does.
    port: int | None = None
    concurrency: int = 1
    loader: str | None = None
    device: str = "cpu"
    threads: int = 1
    # Token ids to answer, in at most so many tokens.
    prompts: list[list[int]] = field(default_factory=list)
    answer_tokens: int = 0


class Listed(TypedDict):
    """A task, or a group that is scored as one."""

    metric: str
    items: int
    # Of its definition and code, and of every item's row, prompt and target.
    digest: str
    needs_log_probabilities: bool


class Item(TypedDict):
    score: float
    # Digests: of the chosen or extracted answer, and of the model's raw response.
    answer: str
    response: str


class Answer(TypedDict):
    tokens: int
    capped: bool
    looping: bool


class Scored(TypedDict):
    tasks: dict[str, list[Item]]
    answers: list[Answer]
