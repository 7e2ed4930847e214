"""Describe a model's first MTP layer from the names of its tensors.

An MTP layer normalizes a token's last hidden state and the next token's embedding, projects the two
to one hidden state, and passes that through a block, a final norm and the model's own head. The
block is a decoder layer of the model's own class, so one of the decoder's layers is its template.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from quant_pipeline.checkpoint.config import Config
from quant_pipeline.checkpoint.names import experts_name
from quant_pipeline.checkpoint.optional_parts import MTP, OptionalParts
from quant_pipeline.models.inventory import Inventory


class MtpModules(NamedTuple):
    block: str
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str


# Qwen's names, and those of DeepSeek and GLM, where `{}` is the layer after the decoder's last.
NAMED = MtpModules(
    "mtp.layers.0", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"
)
NUMBERED = MtpModules("{}", "{}.enorm", "{}.hnorm", "{}.eh_proj", "{}.shared_head.norm")
# Copies of the model's embeddings and head, and tensors that loaders skip.
_BESIDE_THE_BLOCK = re.compile(r"\.(embed_tokens|shared_head\.head)\b|\.[kv]_scale$|inv_freq$")


@dataclass(frozen=True)
class MtpLayout:
    modules: MtpModules
    # The index and the name of the decoder layer that has the same modules as the block.
    index: int
    template: str

    @property
    def is_numbered(self) -> bool:
        return self.modules != NAMED

    def is_in_block(self, name: str) -> bool:
        return _is_in_block(name, self.modules)

    def in_template(self, name: str) -> str:
        """Return the template's name for a module or tensor of the block."""
        return self.template + name.removeprefix(self.modules.block)

    def in_block(self, name: str) -> str:
        return self.modules.block + name.removeprefix(self.template)


def mtp_tensors(names: Iterable[str], config: Config) -> list[str]:
    """Select the tensors of all MTP layers. Qwen3-Next has one that its config omits."""
    parts = OptionalParts(config)
    return [n for n in names if n.startswith("mtp.") or parts.part_of(n) == MTP]


def mtp_path(linear: str) -> str:
    """Return a linear layer's path within its layer. A layer's routed experts share one."""
    return re.split(r"\.\d+\.", experts_name(linear) or linear, maxsplit=1)[1]


def stored_weights(linears: Collection[str], tensors: Iterable[str]) -> list[str]:
    """Select the tensors that hold the weights of these linear layers, singly or stacked."""
    experts = {experts_name(name) for name in linears}
    modules = ((name, *name.rpartition(".")[::2]) for name in tensors)
    return [
        name
        for name, module, leaf in modules
        if (module in linears and leaf == "weight") or (module in experts and "bias" not in leaf)
    ]


def find_mtp(inventory: Inventory) -> MtpLayout | None:
    """Return the first MTP layer's layout, or None if the files hold none of a known design."""
    stack, unloaded = inventory.stack, set(inventory.unloaded)
    following = f"{stack}.{inventory.layer_count}"
    for modules in (NAMED, MtpModules(*(name.format(following) for name in NUMBERED))):
        if not all(f"{name}.weight" in unloaded for name in modules[1:]):
            continue
        block = {_path(n, modules.block) for n in unloaded if _is_in_block(n, modules)}
        alike = [index for index, paths in _paths_by_layer(inventory).items() if paths == block]
        if alike and f"{stack.rpartition('.')[0]}.norm.weight" in inventory.views:
            return MtpLayout(modules, max(alike), f"{stack}.{max(alike)}")
    return None


def _is_in_block(name: str, modules: MtpModules) -> bool:
    block, *others = (f"{module}." for module in modules)
    is_other = f"{name}.".startswith(tuple(others)) or _BESIDE_THE_BLOCK.search(name)
    return name.startswith(block) and not is_other


def _paths_by_layer(inventory: Inventory) -> dict[int, set[str]]:
    stack, paths = inventory.stack, defaultdict(set)
    converted = (name for conversion in inventory.conversions for name in conversion.sources)
    for name in (n for n in (*inventory.views, *converted) if n.startswith(f"{stack}.")):
        index = name.removeprefix(f"{stack}.").partition(".")[0]
        paths[int(index)].add(_path(name, f"{stack}.{index}"))
    return paths


def _path(name: str, layer: str) -> str:
    """Return a name within its layer. Experts count as one, whether they are stacked or not."""
    before, experts, _ = name.removeprefix(layer).partition(".experts.")
    return before + experts
