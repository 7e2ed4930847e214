"""How the load test starts and queries an engine's server."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from quant_pipeline.checkpoint.config import Config
from quant_pipeline.schema.request import Options

# A function that posts JSON to a path on the running server, and returns the reply.
Post = Callable[[str, dict[str, Any]], Any]


@dataclass(frozen=True)
class Launch:
    """The settings with which the load test starts an engine."""

    checkpoint: str
    options: Options
    device: str
    # The number of tokens in the longest request. The KV cache for a model's full context length
    # might not fit on the GPU.
    context: int
    # Skip the vision and audio encoders. A twin lacks their processors, and the CPU emulation can't
    # run them.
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
    # The flags that select Mistral's own tokenizer, for a checkpoint that relies on tekken.json.
    tekken_flags: tuple[str, ...] = ()
    applies_rotations: bool = False
    rounds_by_reciprocal: bool = False
    # Whether the rehearsal also serves its twin on this engine. Some engines' kernels may not
    # support the twin's small shapes.
    serves_twins: bool = False
    # These are two ways to get the log probability of each prompt token after the first: query the
    # server, or run a command that prints them. An engine that has neither is judged by the tokens
    # that it generates greedily.
    score_prompt: Callable[[Post, str, list[int]], list[float]] | None = None
    probe: Callable[[Launch, list[list[int]]], list[str]] | None = None
