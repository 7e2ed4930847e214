"""Find the scheme that a quantized checkpoint gives each linear layer, from its configs alone."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from fnmatch import filter as fnmatch_filter
from pathlib import Path

from quant_pipeline.checkpoint.encoded import encoded_names, plain_names, prequantized_method
from quant_pipeline.checkpoint.integer_config import INTEGER_METHODS
from quant_pipeline.checkpoint.names import fused_name, in_first_expert
from quant_pipeline.errors import Refusal
from quant_pipeline.formats.pins import HEAD, REGEX
from quant_pipeline.formats.scheme import MXFP4, Scheme
from quant_pipeline.inspector.layouts import gptq, modelopt, mxfp4
from quant_pipeline.inspector.layouts.declaration import Declaration
from quant_pipeline.inspector.stored import LAYOUTS, StoredCheckpoint, UnreadableConfig, other_names
from quant_pipeline.models.inventory import Inventory, Linear
from quant_pipeline.planning.assignment import is_routed

FP4_EXPERTS = Scheme("mxfp4", MXFP4)


def read_declaration(folder: Path, inventory: Inventory) -> Declaration:
    """Parse the quantization config in `folder`, which need not hold any weights."""
    stored = StoredCheckpoint(folder, headers={})
    inline = stored.inline_config
    try:
        # NVIDIA's DeepSeek-V4 keeps its source's `quant_method`, and adds ModelOpt's keys to it.
        if stored.modelopt_config or "quant_algo" in inline:
            return modelopt.declare(stored.modelopt_config or inline)
        if stored.method == "mxfp4":
            return mxfp4.declare(inline)
        if stored.method in INTEGER_METHODS:  # Only the index shows which layers these skip.
            return gptq.declare(inline, inventory.linears.keys())
        if stored.method in LAYOUTS:
            return stored.declared
    except (
        UnreadableConfig,
        AttributeError,
        KeyError,
        OverflowError,
        TypeError,
        ValueError,
        re.error,
    ) as error:
        cause = f"Its quantization config is malformed ({str(error)[:200]})."
        raise Refusal(cause, "`quant-pipeline check` says more.") from None
    cause = f"It is quantized by {stored.method}, whose config can't be read."
    raise Refusal(cause, f"These layouts can: {', '.join(LAYOUTS)}.")


def declared_schemes(folder: Path, inventory: Inventory) -> dict[str, Scheme]:
    """Return the scheme of each linear layer that the checkpoint in `folder` holds quantized.

    `inventory` lists the layers of that checkpoint, or of a model of the same shape. The output
    head is included. All of a layer's routed experts are taken to be like the first.
    """
    if not prequantized_method(folder):
        return {}
    declaration = read_declaration(folder, inventory)
    firsts = [x for x in inventory.linears.values() if not x.expert and x.kept != "router"]
    names = {linear.name: _names(linear) for linear in (*firsts, inventory.head)}
    unquantized = _excluded(declaration.excluded, names)
    unquantized |= _stored_plain(folder, firsts, inventory.head)
    # ModelOpt once omitted the list if it would have held only the head.
    if not declaration.excluded and declaration.scheme_for(["any layer"]):
        unquantized.add(inventory.head.name)
    schemes = {
        name: declaration.scheme_for(names[name]) for name in names if name not in unquantized
    }
    if declaration.layout == "fp8":
        schemes.pop(inventory.head.name, None)
        if StoredCheckpoint(folder, headers={}).config.get("expert_dtype") == "fp4":
            schemes |= {x.name: FP4_EXPERTS for x in firsts if is_routed(x) and x.name in schemes}
    return {
        name: scheme
        for name in (*inventory.linears, inventory.head.name)
        if (scheme := schemes.get(in_first_expert(name)))
    }


def _names(linear: Linear) -> list[str]:
    """Return every name that a config may use for a layer: in the files, and in transformers."""
    stacked = linear.source.removesuffix(".weight") if linear.expert is not None else linear.name
    head = [HEAD] if linear.module.endswith(HEAD) else []
    names = [*other_names(linear.name), stacked, *other_names(linear.module), *head]
    return [*dict.fromkeys(names + [name.removeprefix("model.") for name in names])]


def _excluded(exclusions: Iterable[str], names: Mapping[str, list[str]]) -> set[str]:
    """Return the layers that a config's exclusions name.

    A pattern is tried on the other names only if it matches none of those in the files. Otherwise
    Step's `*.mlp.*`, which means its dense layers, would match what transformers calls its experts.
    """
    in_files = _matcher({name: [name, *filter(None, [fused_name(name)])] for name in names})
    elsewhere = _matcher(names)
    return {name for pattern in exclusions for name in in_files(pattern) or elsewhere(pattern)}


def _matcher(names: Mapping[str, list[str]]) -> Callable[[str], set[str]]:
    """Match a `re:` pattern from the start of a name, and any other against its whole parts."""
    by_run: dict[str, set[str]] = defaultdict(set)
    by_name: dict[str, set[str]] = defaultdict(set)
    for linear, aliases in names.items():
        for alias in aliases:
            by_name[f".{alias}."].add(linear)
            for run in runs_of_parts(alias):
                by_run[run].add(linear)

    def match(pattern: str) -> set[str]:
        if pattern.startswith(REGEX):
            regex = re.compile(pattern.removeprefix(REGEX))
            found = [name for name in by_name if regex.match(name[1:-1])]
        elif re.search(r"[*?[]", pattern):
            found = fnmatch_filter(by_name, f"*.{pattern}.*")
        else:
            return by_run.get(pattern.removesuffix(".weight").strip("."), set())
        return {linear for name in found for linear in by_name[name]}

    return match


def runs_of_parts(name: str) -> set[str]:
    """Return each sequence of consecutive dotted parts of a name, such as `layers.0.mlp`."""
    parts = name.split(".")
    return {".".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end)}


def _stored_plain(folder: Path, linears: list[Linear], head: Linear) -> set[str]:
    """Return the layers that have no scales in the index, which many exclusion lists omit."""
    if (encoded := encoded_names(folder)) is None:
        return set()
    plain = {*(plain_names(folder) or ())} - encoded
    stored = {x.name for x in linears if not plain.isdisjoint((x.weight, x.source))}
    # A tied head has no tensor of its own.
    has_head_scales = any(f"{name}.weight" in encoded for name in _names(head))
    return stored if has_head_scales else stored | {head.name}


def bytes_saved(folder: Path, inventory: Inventory) -> int:
    """Return how much smaller than the dequantized model the checkpoint in `folder` is."""
    linears = inventory.linears | {inventory.head.name: inventory.head}
    plain_bits = 8 * inventory.dtype.itemsize
    saved = (
        linears[name].rows * linears[name].columns * (plain_bits - scheme.weights.bits)
        for name, scheme in declared_schemes(folder, inventory).items()
        if scheme.is_known
    )
    return round(sum(saved) / 8)
