"""The row type that every reader yields, and helpers for the names of its columns."""

import re
import unicodedata
from typing import Any, NamedTuple


class Row(NamedTuple):
    file: str
    # The row's position for messages, such as "line 7".
    position: str
    # A record, a bare string or a list of chat messages.
    value: Any
    # The folder that paths in the row are relative to. A hub data set has none.
    folder: Any = None

    @property
    def place(self) -> str:
        return f"{self.file}, {self.position}"


def quoted_name(name: Any) -> str:
    """Quote a key's name for a finding, unless it looks like a user's data, which stays private."""
    return f"`{name}`" if re.fullmatch(r"[A-Za-z_][\w-]{0,39}", str(name)) else "something else"


def normalize_name(name: Any) -> str:
    """Normalize a column's or a role's name: its case, Unicode form, spaces and punctuation."""
    return unicodedata.normalize("NFKC", str(name)).strip().rstrip(".:").casefold()
