"""What every reader yields, and how the names in it are compared."""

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


def fold(name: Any) -> str:
    """A column's or a role's name, however it was typed."""
    return unicodedata.normalize("NFKC", str(name)).strip().rstrip(".:").casefold()
