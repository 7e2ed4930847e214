"""Which linear layers vLLM's class for each architecture builds in a decoder layer.

`make vllm-table` generates vllm_classes.json from vLLM's own classes.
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
    """The linear layers that an engine's model class builds.

    Each is named by its path within a decoder layer, with `*` in place of an index.
    """

    # The layers that always receive the quantization config, those that never do, and those for
    # which that depends on the model's config or is unknown. All the routed experts of a decoder
    # layer count as one entry.
    quantizable: Sequence[str] = ()
    unquantized: Sequence[str] = ()
    undecided: Sequence[str] = ()
    # Maps the last part of a fused layer's name to the checkpoint's layers that it is made of.
    fused: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # Regular-expression substitutions on tensor names, applied in order. None drops the tensor.
    renames: Sequence[tuple[str, str | None]] = ()
    # Whether the output head is always built unquantized.
    plain_head: bool = False
    # Whether `embed_tokens` is always built unquantized.
    plain_embeddings: bool = False
    # Whether the class is a wrapper that builds its decoder from `text_config`.
    wraps_text_model: bool = False
    # If the class could not be analysed, the reason.
    unread: str = ""

    def place(self, linear: str) -> str | None:
        """Return the engine's layer that loads this linear layer of the checkpoint, if known."""
        name = f"{linear}.weight"
        for old, new in self.renames:
            if new is not None:
                name = re.sub(old, new, name, count=1)
            elif re.search(old, name):
                return None
        path = re.sub(r"\.\d+(?=\.)", ".*", name).partition(".*.")[2].removesuffix(".weight")
        path = re.sub(r"\bexperts\..*", "experts", path)
        parent, dot, leaf = path.rpartition(".")
        fused_paths = (parent + dot + fused for fused, parts in self.fused.items() if leaf in parts)
        built = (*self.quantizable, *self.unquantized, *self.undecided)
        return next((option for option in (path, *fused_paths) if option in built), None)

    def leaves_unquantized(self, linear: str) -> bool:
        return bool(self.unquantized) and self.place(linear) in self.unquantized


def no_class(config: Config) -> ModelClass:
    return ModelClass(unread="the source of its model class was not read")


def vllm_class(config: Config) -> ModelClass:
    """Look up vLLM's class for a model, following a multimodal wrapper to its decoder."""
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
    """Load the table, keyed by class name and, for configs that name no class, by family."""
    rows: list[dict[str, Any]] = json.loads(TABLE.read_text())["classes"]
    named: dict[str, ModelClass] = {}
    for row in rows:
        named |= dict.fromkeys(row.pop("architectures"), ModelClass(**row))
    causal_last = sorted(named, key=lambda name: name.endswith("ForCausalLM"))
    return {family(name): named[name] for name in causal_last} | named
