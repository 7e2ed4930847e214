"""What the load test needs to know of an engine's server."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from quant_pipeline.checkpoint.config import Config
from quant_pipeline.schema.request import Options

# Posts JSON to a path of the running server, and returns the reply.
Post = Callable[[str, dict[str, Any]], Any]


@dataclass(frozen=True)
class Launch:
    """One start of an engine for testing."""

    checkpoint: str
    options: Options
    device: str
    # Tokens in the longest request. A model's full context can need more cache than a GPU has.
    context: int
    # Without a model's towers, whose processors a twin lacks and an emulation can't run.
    text_only: bool = False
    config: Config = field(default_factory=dict)


@dataclass(frozen=True)
class Server:
    package: str
    # The command that a user runs. The load test adds `test_flags`, the host and the port.
    serve: Callable[[str, Options], list[str]]
    test_flags: Callable[[Launch], list[str]]
    variables: dict[str, str] = field(default_factory=dict)
    # Request fields that make a stream run to its full length and report its token count.
    stream_fields: dict[str, Any] = field(
        default_factory=lambda: {"ignore_eos": True, "stream_options": {"include_usage": True}}
    )
    applies_rotations: bool = False
    rounds_by_reciprocal: bool = False
    # Whether the rehearsal's twin is served too. Others' kernels may not take its small shapes.
    serves_twins: bool = False
    # Two ways to the log probability of each prompt token after the first: ask the server, or run
    # a command that prints them. With neither, the engine is judged by its greedy choices.
    score_prompt: Callable[[Post, str, list[int]], list[float]] | None = None
    probe: Callable[[Launch, list[list[int]]], list[str]] | None = None
