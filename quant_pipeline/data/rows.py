"""What every reader yields, and how the names in it are compared."""

import re
import unicodedata
from typing import Any, NamedTuple


class Row(NamedTuple):
    file: str
    # Where in the file a message should send the user: "line 7".
    position: str
    # A record, a bare string or a list of chat messages.
    value: Any
    # What paths in it are relative to. A hub data set has no folder.
    folder: Any = None

    @property
    def place(self) -> str:
        return f"{self.file}, {self.position}"


def quoted_name(name: Any) -> str:
    """A key's name for a finding. Anything that looks like text is withheld."""
    return f"`{name}`" if re.fullmatch(r"[A-Za-z_][\w-]{0,39}", str(name)) else "something else"


def fold(name: Any) -> str:
    """A column's or a role's name, however it was typed."""
    return unicodedata.normalize("NFKC", str(name)).strip().rstrip(".:").casefold()
