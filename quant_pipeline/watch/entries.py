"""The types of a parsed watch list, and the look-up of a model's entries."""

import math
import re
import shlex
from dataclasses import dataclass, field
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, field_validator

from quant_pipeline.hub.names import is_on_hub
from quant_pipeline.schema.request import Positive, Share

MULTIPLIERS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}
PLACEHOLDERS = ("checkpoint", "model", "revision", "format", "device")
SHELL_OPERATORS = {"|", "||", "&&", ";", "<", ">", ">>", "2>&1"}


class Rules(BaseModel):
    """An entry's settings that are not options of a run."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    # A pattern matches only models with at most this many parameters.
    max_parameters: int | None = None
    # The gates that a checkpoint must pass before the published pointer moves.
    accept_contract: bool = False
    max_kl_increase: Share | None = None
    max_perplexity_increase: Share | None = None
    command: tuple[str, ...] = ()
    command_hours: Positive = 6

    @field_validator("max_parameters", mode="before")
    @classmethod
    def _parse_count(cls, text: Any) -> int:
        # "1,500M" is 1.5B to some readers and 1.5M to others, so commas are refused.
        match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\+?\d+)?) ?([kmbt]?)", str(text).lower())
        if not match or not 1000 <= (count := float(match[1]) * MULTIPLIERS[match[2]]) < math.inf:
            raise ValueError("should be a count of parameters, such as 500M or 1.5B")
        return round(count)

    @field_validator("command", mode="before")
    @classmethod
    def _parse_command(cls, command: Any) -> Any:
        words = shlex.split(command) if isinstance(command, str) else command
        if operators := SHELL_OPERATORS.intersection(words):
            raise ValueError(f"runs without a shell, so {min(operators)} belongs in a script")
        for name in re.findall(r"\{(\w+)\}", " ".join(words)):
            # Other braces may be meant for the program, so only a near miss is reported.
            if name not in PLACEHOLDERS and (
                close := get_close_matches(name, PLACEHOLDERS, 1, 0.8)
            ):
                raise ValueError(f"has {{{name}}}, which should probably be {{{close[0]}}}")
        return words


@dataclass(frozen=True)
class Entry:
    # A model's name, or a pattern such as Qwen/Qwen3*.
    model: str
    # A branch, tag or commit to follow in place of the default branch.
    revision: str | None
    formats: tuple[str, ...]
    # The options that the file sets, validated.
    options: dict[str, Any]
    rules: Rules
    # The gate command's working folder, which is the watch list's. It is None for a list on S3.
    folder: Path | None
    # The names of the settings that come from the list's `defaults`.
    inherited: frozenset[str]
    # The line of the watch list on which the entry starts.
    line: int = field(default=0, compare=False)

    @property
    def is_pattern(self) -> bool:
        return is_pattern(self.model)

    @property
    def organisation(self) -> str:
        return self.model.partition("/")[0]


@dataclass(frozen=True)
class Watchlist:
    entries: tuple[Entry, ...] = ()
    # The sensor launches nothing more while this many runs are queued or running.
    max_active_runs: int = 10
    # How many models, or pages of an organisation's listing, one sensor tick checks.
    checks_per_tick: int = 50
    # This changes whenever the file is saved.
    stamp: str = field(default="", compare=False)

    def entries_for(self, model: str) -> list[Entry]:
        """Return the entries that name `model`, or else the patterns that match it, in order."""
        name = comparable(model)
        return self._named.get(name) or [
            entry for entry in self.patterns if fnmatchcase(name, entry.model.lower())
        ]

    def entry_for(self, model: str, format: str) -> Entry | None:
        """Return the entry that lists this format, or else the model's first entry."""
        entries = self.entries_for(model)
        listing = (entry for entry in entries if format in entry.formats)
        return next(listing, entries[0]) if entries else None

    def entry_listing(self, model: str, format: str) -> Entry | None:
        """Return the entry that lists this format of the model, if there is one."""
        entry = self.entry_for(model, format)
        return entry if entry and format in entry.formats else None

    @cached_property
    def patterns(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.is_pattern]

    @cached_property
    def _named(self) -> dict[str, list[Entry]]:
        named: dict[str, list[Entry]] = {}
        for entry in self.entries:
            if not entry.is_pattern:
                named.setdefault(comparable(entry.model), []).append(entry)
        return named


def is_pattern(model: str) -> bool:
    return is_on_hub(model) and "*" in model


def comparable(model: str) -> str:
    """Normalize a model's name for comparison. The hub ignores case, but folders and S3 don't."""
    return model.lower() if is_on_hub(model) else model
