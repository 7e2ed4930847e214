"""How a checkpoint will be served. The rules, the rehearsal and the serve command all follow it."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from quant_pipeline.errors import Refusal

# The load test's prompts and answers need this many tokens.
MIN_CONTEXT = 512

_NOT_IN_A_TEST = "The load test must reach the server. Add that flag when you serve the checkpoint."
_MORE_GPUS = "The load test runs one replica on --tp GPUs. Add that flag when you serve it."
# The engines' flags that --engine-arg doesn't take, by what to do instead. Most would change the
# deployment without the rules knowing of it.
_RESERVED = {
    "Use --tp.": "tensor-parallel-size tp-size tp",
    "Use --ep.": "enable-expert-parallel expert-parallel-size moe-expert-parallel-size ep-size ep",
    "Use --context.": "max-model-len context-length max-seq-len",
    "Use --adapter.": "lora-modules lora-paths",
    "Use --kv-cache.": "kv-cache-dtype",
    "Use --trust-remote-code.": "trust-remote-code",
    _NOT_IN_A_TEST: "host port uds model model-path served-model-name ssl-keyfile ssl-certfile",
    _MORE_GPUS: "data-parallel-size dp-size dp pipeline-parallel-size pp-size pp nnodes",
}
_SECRET = re.compile(r"--(admin.)?api.key|--hf.token")
_ENGINE_PREFIX = re.compile(r"\s*([A-Za-z][\w-]*):\s*(?=-)")
# A JSON value that lost its outer quotes to the user's shell.
_BARE_JSON = re.compile(r"(?<![^\s=])\{.*?\}(?=\s+--|\s*$)", re.DOTALL)


@dataclass(frozen=True)
class Deployment:
    tp: int = 1
    # Whether each of the `tp` ranks holds whole routed experts, and not a shard of every expert.
    ep: bool = False
    gpu: str | None = None
    context: int | None = None
    # As typed: flags and values, after an optional `ENGINE:`.
    engine_arg: Sequence[str] = ()
    # The folders of LoRA adapters that were trained on the original.
    adapter: Sequence[str] = ()

    def engine_words(self, engine: str) -> list[str]:
        """Return the words that --engine-arg adds to an engine's command.

        Arguments that name no engine are for the one that isn't transformers.
        """
        meant = {engine} if engine == "transformers" else {engine, None}
        parsed = map(parse_engine_arg, self.engine_arg)
        return [word for name, words in parsed if name in meant for word in words]


def parse_engine_arg(text: str) -> tuple[str | None, list[str]]:
    """Split `vllm:--reasoning-parser qwen3` into the engine, if one is named, and the words."""
    if _SECRET.search(text):
        raise Refusal(
            "--engine-arg holds a key, which would be stored with the run.",
            "Leave it out, and add it when you serve the checkpoint.",
        )
    prefix = _ENGINE_PREFIX.match(text)
    rest = text[prefix.end() :] if prefix else text
    try:
        words = shlex.split(_BARE_JSON.sub(lambda found: shlex.quote(found[0]), rest))
    except ValueError:
        raise Refusal(f"--engine-arg {text!r} has an unclosed quote.", "Close it.") from None
    if not words:
        raise Refusal("--engine-arg is empty.", "Give it a value, or leave it out.")
    for flag in (word.partition("=")[0] for word in words if word.startswith("-")):
        name = flag.lstrip("-").replace("_", "-")
        for fix, names in _RESERVED.items():
            # argparse takes the start of a long flag for all of it, as in --tensor-parallel.
            is_short_for = flag.startswith("--") and f" {name}-" in f" {names}"
            if is_short_for or name in names.split():
                raise Refusal(f"--engine-arg can't set {flag}.", fix)
    return prefix[1].lower() if prefix else None, words
