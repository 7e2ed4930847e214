"""What every reader yields."""

from typing import Any, NamedTuple


class Row(NamedTuple):
    file: str
    # Where in the file a message should send the user: "line 7".
    position: str
    # A record, a bare string or a list of chat messages.
    value: Any

    @property
    def place(self) -> str:
        return f"{self.file}, {self.position}"
