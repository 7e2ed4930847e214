"""The ways in which loaders match a module's name against an exclusion list."""

import re
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache

_LATENT_PROJECTIONS = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")


def exact_or_regex(name: str, patterns: Sequence[str]) -> bool:
    """Match an exact name, or a `re:` pattern anchored at the start. Globs are not supported."""
    return name in patterns or any(
        re.match(pattern[3:], name) for pattern in _regexes(tuple(patterns))
    )


def glob(name: str, patterns: Sequence[str]) -> bool:
    return name in patterns or any(
        fnmatchcase(name, pattern) for pattern in _globs(tuple(patterns))
    )


def glob_regex_or_parent(name: str, patterns: Sequence[str]) -> bool:
    """Match a glob or a full `re:` pattern against the name or any of its parent modules."""
    parts = name.split(".")
    candidates = [".".join(parts[:count]) for count in range(len(parts), 0, -1)]
    return any(
        glob(candidate, patterns)
        or any(re.fullmatch(pattern[3:], candidate) for pattern in _regexes(tuple(patterns)))
        for candidate in candidates
    )


def substring(name: str, patterns: Sequence[str]) -> bool:
    return any(pattern in name for pattern in patterns)


def substring_or_glob(name: str, patterns: Sequence[str]) -> bool:
    """Match a substring or a glob, so that `mlp.gate` also excludes `mlp.gate_up_proj`."""
    return substring(name, patterns) or glob(name, patterns)


def wildcard_on_any_part(name: str, patterns: Sequence[str]) -> bool:
    """Match a glob against the whole name, or against any one of its dotted parts.

    An entry that ends in a projection of latent attention matches that projection in every layer.
    """
    parts = name.split(".")
    latent = (f".{leaf}" for leaf in _LATENT_PROJECTIONS if leaf in parts[-1])
    return any(glob(candidate, patterns) for candidate in (name, *parts)) or any(
        pattern.endswith(leaf) for leaf in latent for pattern in patterns
    )


def exact(name: str, patterns: Sequence[str]) -> bool:
    return name in patterns


def run_of_parts(name: str, patterns: Sequence[str]) -> bool:
    """Match any sequence of consecutive dotted parts of the name.

    `mlp.gate` matches `layers.0.mlp.gate` and its submodules, but not `mlp.gate_proj`.
    """
    parts = name.split(".")
    runs = {".".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end)}
    return not runs.isdisjoint(patterns)


def regex_prefix_or_suffix(name: str, patterns: Sequence[str]) -> bool:
    """Match a regular expression from the start of the name up to a dot, or a literal suffix."""
    return name.endswith(tuple(patterns)) or bool(_any_prefix(tuple(patterns)).match(name))


@lru_cache(maxsize=16)
def _any_prefix(patterns: tuple[str, ...]) -> re.Pattern[str]:
    valid = ["(?!)"]
    for pattern in patterns:
        with suppress(re.error):  # Skip a glob that was meant for another engine.
            valid.append(re.compile(f"(?:{pattern})").pattern)
    return re.compile(rf"(?:{'|'.join(valid)})(?:(?<=\.)|(?=\.|$))")


# A large mixture of experts has tens of thousands of modules, and hundreds of exact names in its
# exclusion list. Caching which entries are patterns avoids scanning the list for each module.
@lru_cache(maxsize=16)
def _regexes(patterns: tuple[str, ...]) -> list[str]:
    return [pattern for pattern in patterns if pattern.startswith("re:")]


@lru_cache(maxsize=16)
def _globs(patterns: tuple[str, ...]) -> list[str]:
    return [pattern for pattern in patterns if any(sign in pattern for sign in "*?[")]
