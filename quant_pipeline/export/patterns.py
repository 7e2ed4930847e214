"""Build regular expressions that match the same modules under every loader's names for them.

A multimodal checkpoint's `model.language_model.layers.0` is `model.layers.0` in
`AutoModelForCausalLM` and `language_model.model.layers.0` in vLLM. An exact name would not match
there, and the weights would be dropped without an error. A bare suffix would also match
`mtp.layers.0`.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from quant_pipeline.checkpoint.names import experts_name, fused_name
from quant_pipeline.export.contents import Contents


def layer_patterns(contents: Contents, names: Iterable[str]) -> list[str]:
    """Return one pattern for each kind of linear layer in `names`, listing its layer indices."""
    layers: dict[str, dict[str, None]] = defaultdict(dict)
    for name in names:
        linear = contents.inventory.linears.get(name)
        # Some of SGLang's model classes look up a fused matrix only under its fused name.
        known_as = (name, linear.module if linear else None, fused_name(name))
        renamed = contents.aliases(filter(None, (name, fused_name(name))))
        aliases = [_split(alias) for alias in (*known_as, *renamed) if alias]
        paths = _either(path for _, path in aliases)
        layers[paths][aliases[0][0]] = None
    *wrappers, stack = contents.stack.split(".")
    start = rf"({_either(map(re.escape, ['model', *wrappers]))}\.)*{re.escape(stack)}"
    if any(alias.startswith(".") for alias in contents.aliases([f"{contents.stack}.0"])):
        start = rf"\.?{start}"
    return [rf"re:{start}\.{_either(indices)}\.{paths}$" for paths, indices in layers.items()]


def mtp_patterns(contents: Contents, names: Collection[str]) -> list[str]:
    """Return patterns for modules of an MTP layer, which may be numbered or have its own name."""
    numbered = dict.fromkeys(name for name in names if name.startswith(f"{contents.stack}."))
    paths = (
        rf"{re.escape(experts)}(\..*)?"
        if (experts := experts_name(name))
        else _either(map(re.escape, contents.names_of(name)))
        for name in names
        if name not in numbered
    )
    return [*layer_patterns(contents, numbered), *(f"re:{path}$" for path in dict.fromkeys(paths))]


def _split(name: str) -> tuple[str, str]:
    """Split a module's name into its layer index and a pattern for its path within the layer."""
    _, layer, path = re.split(r"\.(\d+)\.", name, maxsplit=1)
    # Loaders hold a layer's experts as one module, and disagree on the names inside it.
    experts = experts_name(f".{path}")
    return layer, rf"{re.escape(experts[1:])}(\..*)?" if experts else re.escape(path)


def _either(options: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(options))
    return distinct[0] if len(distinct) == 1 else f"({'|'.join(distinct)})"


def head_pattern(contents: Contents) -> str:
    head = contents.inventory.head
    leaves = (name.rpartition(".")[2] for name in (head.name, head.module))
    return rf"re:(.*\.)?{_either(map(re.escape, leaves))}$"


def module_pattern(module: str) -> str:
    """Return a pattern for a module and all its children, under any parent."""
    leaf = module.rpartition(".")[2]
    return module if module.startswith("lm_head") else rf"re:(.*\.)?{re.escape(leaf)}(\..*)?$"
