"""Regular expressions that find the same modules under every loader's names for them.

One multimodal checkpoint's `model.language_model.layers.0` is `model.layers.0` to
`AutoModelForCausalLM` and `language_model.model.layers.0` to vLLM. An exact name misses there,
and the weights are dropped without an error. A bare suffix would match `mtp.layers.0` too.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

from quant_pipeline.checkpoint.names import experts_name, fused_name
from quant_pipeline.export.contents import Contents


def layer_patterns(contents: Contents, names: Iterable[str]) -> list[str]:
    """One pattern for each kind of linear among `names`, listing the layers that it covers."""
    layers: dict[str, dict[str, None]] = defaultdict(dict)
    for name in names:
        linear = contents.inventory.linears.get(name)
        # Some of SGLang's classes ask about a fused matrix only by its own name.
        known_as = (name, linear.module if linear else None, fused_name(name))
        aliases = [_split(alias) for alias in known_as if alias]
        paths = _either(path for _, path in aliases)
        layers[paths][aliases[0][0]] = None
    *wrappers, stack = contents.stack.split(".")
    start = rf"({_either(map(re.escape, ['model', *wrappers]))}\.)*{re.escape(stack)}"
    return [rf"re:{start}\.{_either(indices)}\.{paths}$" for paths, indices in layers.items()]


def _split(name: str) -> tuple[str, str]:
    """A module's layer, and a pattern for its place within the layer."""
    _, layer, path = re.split(r"\.(\d+)\.", name, maxsplit=1)
    # Loaders hold a layer's experts as one module, and differ on its members' names.
    experts = experts_name(f".{path}")
    return layer, rf"{re.escape(experts[1:])}(\..*)?" if experts else re.escape(path)


def _either(options: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(options))
    return distinct[0] if len(distinct) == 1 else f"({'|'.join(distinct)})"


def head_pattern(contents: Contents) -> str:
    head = contents.inventory.head
    leaves = (name.rpartition(".")[2] for name in (head.name, head.module))
    return rf"re:(.*\.)?{_either(map(re.escape, leaves))}$"


def tower_pattern(tower: str) -> str:
    """Everything within a module, wherever a loader hangs it."""
    leaf = tower.rpartition(".")[2]
    return tower if tower.startswith("lm_head") else rf"re:(.*\.)?{re.escape(leaf)}(\..*)?$"
