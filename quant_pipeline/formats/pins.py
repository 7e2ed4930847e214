"""Parse `--layer WHICH=FORMAT`, which pins the selected layers to a format."""

import re
import shlex
from typing import NamedTuple

from quant_pipeline.errors import Refusal
from quant_pipeline.formats import SOURCE, parse_format

HEAD = "lm_head"
# This names the first MTP layer, and `mtp.WHICH` some of its linear layers.
MTP = "mtp"
ROLES = ("attention", "mlp", "experts", "shared_experts", HEAD)
# The command-line name of SOURCE, which leaves a layer unquantized.
NONE = "none"
# How compressed-tensors and llm-compressor mark a regular expression.
REGEX = "re:"
ENDS = re.compile(r"(first|last):([1-9][0-9]{0,5})")
EXAMPLES = "Write it like experts=nvfp4, first:2=none or '*.down_proj=fp8'."


class Pin(NamedTuple):
    # One of ROLES, `first:N`, `last:N`, or a glob.
    which: str
    format: str

    @property
    def within_mtp(self) -> str | None:
        """The role or glob that this pin selects in the MTP layer, or None for any other pin."""
        first, _, rest = self.which.partition(".")
        return rest or "*" if first.lower().rstrip("*") == MTP else None

    def __str__(self) -> str:
        return f"{self.which}={NONE if self.format == SOURCE else self.format}"


def globs_instead_of(regex: str) -> str:
    """Return advice for a `re:` pattern, with the equivalent globs if the pattern is simple."""
    body = regex.removeprefix(REGEX).strip("^$")
    choice = re.fullmatch(r"([^()]*)\((?:\?:)?([^()]*)\)([^()]*)", body)
    before, choices, after = choice.groups() if choice else ("", body, "")
    globs = []
    for alternative in choices.split("|"):
        glob = re.sub(r"(\.|\\d|\[0-9\])[*+]", "*", f"{before}{alternative}{after}".strip("^$"))
        globs.append(glob.replace("\\.", ".").strip("*."))
    advice = "Patterns are globs, not regular expressions."
    if not all(re.fullmatch(r"[\w.*\[\]-]+", glob) for glob in globs):
        return advice
    separately = ", each in an option of its own" if len(globs) > 1 else ""
    return f"{advice} Did you mean {' and '.join(map(shlex.quote, globs))}{separately}?"


def parse_pin(text: str) -> Pin:
    which, _, format = (part.strip() for part in text.partition("="))
    if not which or not format:
        raise Refusal(f"--layer {text!r} is not WHICH=FORMAT.", EXAMPLES)
    if which.startswith(REGEX):
        raise Refusal(f"--layer {text!r} is a regular expression.", globs_instead_of(which))
    if "=" in format or re.search(r",(?![^\[]*\])", text):
        raise Refusal(f"--layer {text!r} holds several settings.", "Give --layer once for each.")
    word = which.lower().replace("-", "_").replace(" ", "")
    if word in ROLES or ENDS.fullmatch(word):
        which = word
    elif ":" in word or word in ("first", "last"):
        raise Refusal(f"--layer {text!r} is not first:N or last:N, with N from 1 up.", EXAMPLES)
    if format.lower() == NONE:
        return Pin(which, SOURCE)
    try:
        return Pin(which, parse_format(format))
    except Refusal as refusal:
        fix = f"{refusal.fix.removesuffix('.')}, or {NONE}."
        raise Refusal(f"--layer {text!r}: {refusal.cause}", fix) from None
