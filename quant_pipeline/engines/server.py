"""How an engine's server is started, by the load test and by users alike, and how it is queried."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from quant_pipeline.checkpoint.config import Config, has_experts, has_recurrent_state
from quant_pipeline.schema.deployment import Deployment
from quant_pipeline.schema.request import Options

# A function that posts JSON to a path on the running server, and returns the reply.
Post = Callable[[str, dict[str, Any]], Any]
# A function that returns the text at a path on the running server.
Get = Callable[[str], str]


class ServedAdapter(NamedTuple):
    name: str
    path: str
    rank: int

    def __str__(self) -> str:
        return f"{self.name}={self.path}"


@dataclass(frozen=True)
class Launch:
    """Everything that decides the command which serves a checkpoint."""

    checkpoint: str
    options: Options
    config: Config = field(default_factory=dict)
    # Whether the checkpoint's only complete tokenizer is Mistral's tekken.json.
    tekken: bool = False
    # Skip the vision and audio encoders, whose processors a twin lacks.
    text_only: bool = False
    adapters: Sequence[ServedAdapter] = ()

    @property
    def deployment(self) -> Deployment:
        """The deployment, without expert parallelism where there is nothing to divide."""
        wanted = self.options.deployment
        return replace(wanted, ep=wanted.ep and wanted.tp > 1 and has_experts(self.config))

    def batch_limit(self, flag: str) -> list[str]:
        """Return `flag` with the largest tested concurrency, if the model needs a batch limit.

        Engines reserve the recurrent state of a hybrid model for every sequence of their largest
        batch, and at the default of hundreds or thousands they can run out of memory as they start.
        """
        is_needed = has_recurrent_state(self.config) and self.options.concurrency
        return [flag, str(max(self.options.concurrency))] if is_needed else []


@dataclass(frozen=True)
class Speculation:
    """How an engine is told to draft with the model's MTP layer, and how its drafts are counted."""

    # A pattern for those arguments.
    arguments: str
    # This generates greedily, given the model's name, prompts and a length. It returns the number
    # of drafts that the server verified, and of their tokens that it accepted.
    count: Callable[[Post, Get, str, list[list[int]], int], tuple[int, int]]

    def is_on(self, words: Sequence[str]) -> bool:
        return bool(re.search(self.arguments, " ".join(words), re.IGNORECASE | re.DOTALL))


@dataclass(frozen=True)
class Server:
    package: str
    # The command that is printed for users. The load test adds only the host and the port.
    serve: Callable[[Launch], list[str]]
    variables: dict[str, str] = field(default_factory=dict)
    # Request fields that make a stream run to its full length and report its token count.
    stream_fields: dict[str, Any] = field(
        default_factory=lambda: {"ignore_eos": True, "stream_options": {"include_usage": True}}
    )
    applies_rotations: bool = False
    rounds_by_reciprocal: bool = False
    # Whether the rehearsal also serves its twin on this engine's GPU kernels, which may not
    # support the twin's small shapes.
    serves_twins: bool = False
    # These are two ways to get the log probability of each prompt token after the first: query the
    # server, or run a command that prints them. An engine that has neither is judged by the tokens
    # that it generates greedily.
    score_prompt: Callable[[Post, str, list[int]], list[float]] | None = None
    probe: Callable[[Launch, list[list[int]]], list[str]] | None = None
    # The field by which a request names its LoRA adapter, if the serve command takes adapters.
    choose_adapter: str | None = None
    # The command of a loader probe, which has the engine's own loader read a checkpoint without a
    # GPU. serving/loader_probe.py describes what it prints.
    loader: Callable[[Launch], list[str]] | None = None
    # The GPUs on which the loader takes different branches. Unless --gpu names the target, the
    # probe runs with each of them that can serve the checkpoint as its --gpu.
    loader_gpus: tuple[str, ...] = ()
    speculation: Speculation | None = None

    def drafts_with_mtp(self, words: Sequence[str]) -> bool:
        return bool(self.speculation and self.speculation.is_on(words))
