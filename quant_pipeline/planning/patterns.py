"""Find `--exclude` and `--layer` patterns that match nothing, and suggest what was meant."""

import difflib
import re
import shlex
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from quant_pipeline.formats import SOURCE
from quant_pipeline.formats.pins import ENDS, HEAD, NONE, REGEX, ROLES, globs_instead_of
from quant_pipeline.models.inventory import Inventory, Linear
from quant_pipeline.models.token_mixers import without_numbers
from quant_pipeline.schema.request import Options

MAX_SUGGESTIONS = 3
# Returns the linear layers that the WHICH of `--layer WHICH=FORMAT` names.
Named = Callable[[str], list[Linear]]


class Unmatched(NamedTuple):
    # "exclude" or "layer".
    option: str
    # The option and its value, as they would be typed.
    typed: str
    # The glob or role alone.
    pattern: str


def unmatched_patterns(options: Options, named: Named, inventory: Inventory) -> Iterator[Unmatched]:
    """Yield the patterns that match nothing. Excluding a module that is never quantized is fine."""
    for glob in options.exclude:
        if not _names_a_module(glob, inventory):
            yield Unmatched("exclude", f"--exclude {glob}", glob)
    for pin in options.pins:
        if pin.which in (HEAD, inventory.head.name) or pin.within_mtp or named(pin.which):
            continue
        is_glob = pin.which not in ROLES
        if not (pin.format == SOURCE and is_glob and _names_a_module(pin.which, inventory)):
            yield Unmatched("layer", f"--layer {pin}", pin.which)


def _names_a_module(glob: str, inventory: Inventory) -> bool:
    """Return whether the glob matches any module, even embeddings, a router or a vision encoder."""
    others = (name.rpartition(".")[0] for name in (*inventory.views, *inventory.unloaded))
    names = (HEAD, inventory.head.name, *inventory.linears, *others)
    return any(fnmatchcase(f".{name}.", f"*.{glob}.*") for name in names)


def advice_for(unmatched: Unmatched, named: Named, inventory: Inventory) -> str:
    """Return advice on what to type instead of an unmatched pattern."""
    pattern, is_pin = unmatched.pattern, unmatched.option == "layer"
    example = f"Layers have names like {next(iter(inventory.linears))}."
    if pattern.startswith(REGEX):
        return f"{globs_instead_of(pattern)} {example}"
    if "," in re.sub(r"\[.*?\]", "", pattern):
        return f"Give --exclude once for each glob. {example}"
    if pattern in ROLES or ENDS.fullmatch(pattern):
        if not is_pin and named(pattern):
            return f"--exclude takes only globs. Use --layer {pattern}={NONE}."
        return f"The roles that this model has are {', '.join(_roles(named))}."
    if is_pin and _names_a_module(pattern, inventory):
        return (
            "Only a text decoder's linear layers, lm_head and mtp can be quantized, and no router."
        )
    if numbered := re.search(r"(^|\.)\d+(\.|$)", pattern):
        example += f" They are numbered from 0 to {inventory.layer_count - 1}."
    known = _name_parts(inventory, pattern.strip("*.").count(".") + 1)
    query = (without_numbers(pattern) if numbered else pattern).strip("*.").lower()
    candidates = {name.lower(): name for name in [*known, *(_roles(named) if is_pin else ())]}
    candidates.pop(query if numbered else "", None)
    containing = [name for name in candidates if query in name]
    close = containing + difflib.get_close_matches(query, candidates, MAX_SUGGESTIONS, cutoff=0)
    nearest = [shlex.quote(candidates[name]) for name in dict.fromkeys(close)][:MAX_SUGGESTIONS]
    return f"The nearest names are {', '.join(nearest)}. {example}" if nearest else example


def _roles(named: Named) -> list[str]:
    return [role for role in ROLES if role == HEAD or named(role)]


def _name_parts(inventory: Inventory, length: int) -> list[str]:
    """Return every run of up to `length` parts of linear layers' names, with `*` for indices."""
    names = (role.split(".") for role in {linear.role for linear in inventory.linears.values()})
    runs = {
        ".".join(parts[start : start + size])
        for parts in names
        for size in range(1, length + 1)
        for start in range(len(parts))
    }
    return sorted(run for run in runs if run == run.strip("*."))
