"""Lists what keeps the watch list from being followed, for the UI, the webhook and `list`."""

from dataclasses import dataclass
from typing import Literal

from quant_pipeline.errors import Refusal
from quant_pipeline.store.artifacts import Store
from quant_pipeline.watch.entries import Watchlist, comparable
from quant_pipeline.watch.survey import Survey, load_survey
from quant_pipeline.watch.watchlist import load_watchlist


@dataclass(frozen=True)
class Trouble:
    # Nothing can be launched, a model can't be used, an output or the store needs mending, or the
    # latest run did not publish.
    kind: Literal["stalled", "skipped", "blocked", "unpublished"]
    message: str
    model: str | None = None
    format: str | None = None
    # The line of the model's entry in the watch list.
    line: int | None = None

    def __str__(self) -> str:
        if not self.model:
            return self.message
        format = f" in {self.format}" if self.format else ""
        return f"{self.model}{format} (line {self.line} of the watch list): {self.message}"


def current_trouble(store: Store) -> list[Trouble]:
    """Return the mistakes in the watch list, or else what the latest tick found."""
    try:
        watchlist = load_watchlist()
        return trouble_in(load_survey(store), watchlist) if watchlist.entries else []
    except Refusal as error:
        return [Trouble("stalled", str(error))]


def trouble_in(survey: Survey, watchlist: Watchlist) -> list[Trouble]:
    # A pattern is expected to match some models that can't be quantized, so those are left out.
    lines = {
        comparable(entry.organisation if entry.is_pattern else entry.model): entry.line
        for entry in reversed(watchlist.entries)
    }
    found = [
        Trouble("skipped", problem, model, line=lines[comparable(model)])
        for model, problem in survey.problems().items()
        if comparable(model) in lines
    ]
    for stuck in survey.stuck:
        entry = watchlist.entry_listing(stuck.model, stuck.format)
        if not stuck.model:
            found.append(Trouble("blocked", stuck.message))
        elif entry and not (entry.is_pattern and stuck.inputs):
            kind: Literal["unpublished", "blocked"] = "unpublished" if stuck.from_run else "blocked"
            found.append(Trouble(kind, stuck.message, stuck.model, stuck.format, entry.line))
    return found
