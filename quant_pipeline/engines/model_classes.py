"""What vLLM's class for each architecture builds in a decoder layer.

`make vllm-table` writes vllm_classes.json from the classes themselves.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from quant_pipeline.checkpoint.config import Config, text_config
from quant_pipeline.engines.architectures import architecture, family

TABLE = Path(__file__).with_name("vllm_classes.json")
RUNS_TRANSFORMERS = "it runs transformers' class, and finds what to fuse by tracing that"
NOT_REGISTERED = "it registers no such class"


@dataclass(frozen=True)
class ModelClass:
    """Linears are named by their path within a layer, with `*` for a number."""

    # Those that get the quantization config, those that never do, and those for which it depends
    # on the model's config or could not be followed. A layer's routed experts count as one.
    quantizable: Sequence[str] = ()
    unquantized: Sequence[str] = ()
    undecided: Sequence[str] = ()
    # The last part of a linear's name, and those of the checkpoint's linears that go into it.
    fused: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # Regular expressions for tensors' names, in order. None drops the tensor.
    renames: Sequence[tuple[str, str | None]] = ()
    # Whether its output head never gets the quantization config.
    plain_head: bool = False
    # The same for its embeddings, `embed_tokens`.
    plain_embeddings: bool = False
    # Whether its decoder is the class that `text_config` asks for.
    wraps_text_model: bool = False
    # Why nothing is known of it, if so.
    unread: str = ""

    def place(self, linear: str) -> str | None:
        """Where a linear of the checkpoint's decoder is loaded, if that is known."""
        name = f"{linear}.weight"
        for old, new in self.renames:
            if new is not None:
                name = re.sub(old, new, name, count=1)
            elif re.search(old, name):
                return None
        path = re.sub(r"\.\d+(?=\.)", ".*", name).partition(".*.")[2].removesuffix(".weight")
        path = re.sub(r"\bexperts\..*", "experts", path)
        parent, dot, leaf = path.rpartition(".")
        wholes = (parent + dot + whole for whole, parts in self.fused.items() if leaf in parts)
        built = (*self.quantizable, *self.unquantized, *self.undecided)
        return next((each for each in (path, *wholes) if each in built), None)

    def leaves_unquantized(self, linear: str) -> bool:
        return bool(self.unquantized) and self.place(linear) in self.unquantized


def no_class(config: Config) -> ModelClass:
    return ModelClass(unread="its class was not read")


def vllm_class(config: Config) -> ModelClass:
    found = _classes().get(architecture(config), ModelClass(unread=NOT_REGISTERED))
    if not config.get("architectures"):
        found = _classes().get(family(architecture(config)), found)
    if not found.wraps_text_model:
        return found
    if text_config(config) is config:
        return ModelClass(unread="its decoder's class depends on a config that was not found")
    inner = vllm_class(text_config(config))
    return replace(inner, renames=[*found.renames, *inner.renames])


@cache
def _classes() -> dict[str, ModelClass]:
    """By class name, and by family for a config that names no class."""
    rows: list[dict[str, Any]] = json.loads(TABLE.read_text())["classes"]
    named: dict[str, ModelClass] = {}
    for row in rows:
        named |= dict.fromkeys(row.pop("architectures"), ModelClass(**row))
    causal_last = sorted(named, key=lambda name: name.endswith("ForCausalLM"))
    return {family(name): named[name] for name in causal_last} | named
