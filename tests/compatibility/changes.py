"""How a JSON value differs from its recorded self. Additions don't count."""

import re


def changes(old, new, place=""):
    """A line for each key that has gone, and for each value that is another."""
    if isinstance(old, dict) and isinstance(new, dict):
        found = [f"{place}/{key} is gone" for key in old if key not in new]
        pairs = [(key, old[key], new[key]) for key in old if key in new]
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        found, pairs = [], zip(range(len(old)), old, new, strict=True)
    else:
        return (
            []
            if old == new or _accepts_more(old, new)
            else [f"{place} was {old!r}, and is {new!r}"]
        )
    return found + [line for key, *pair in pairs for line in changes(*pair, f"{place}/{key}")]


def _accepts_more(old, new):
    """An argument may become optional, and a list in run config may take a single value too."""
    if not (isinstance(old, str) and isinstance(new, str)):
        return False
    lone_too = re.sub(r"^Noneable\.ScalarUnion\.(?:String|Int)-(Array\.)", r"Noneable.\1", new)
    # `quantize` still defaults to nvfp4, unless the newer option `like` gives another format.
    by_like = (old, new) == ("place 1, default 'nvfp4'", "place 1, default None")
    return new == old.removesuffix(", required") or lone_too == old or by_like


def keys_of(value):
    """A JSON value's keys at every depth, without the values. A list's items share theirs."""
    if isinstance(value, list):
        return {key: inner for item in value for key, inner in keys_of(item).items()}
    return {key: keys_of(inner) for key, inner in value.items()} if isinstance(value, dict) else {}
