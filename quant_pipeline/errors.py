"""The errors that users see as a message instead of a traceback."""


class Refusal(Exception):
    """The request cannot work as given. The command line exits with status 2."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause, fix)
        self.cause = cause
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.cause} {self.fix}"


class Unavailable(Refusal):
    """A service, disk or GPU can't be used right now. The automation tries again."""


class SourceChanged(Unavailable):
    def __init__(self, name: object) -> None:
        super().__init__(
            f"{name} has changed since this run pinned it.",
            "Once nothing is writing to it, start a new run of the whole chain.",
        )
