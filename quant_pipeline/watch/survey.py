"""Keeps track of each watched model's newest revision, a bounded amount of work at a time."""

import time

from pydantic import BaseModel, ValidationError

from quant_pipeline.errors import Refusal
from quant_pipeline.fs.faults import explain_storage_faults
from quant_pipeline.fs.files import read_json, write_json
from quant_pipeline.hub import hub_api
from quant_pipeline.hub.names import is_on_hub
from quant_pipeline.store.artifacts import Store
from quant_pipeline.watch.deadlines import within
from quant_pipeline.watch.entries import Entry, Watchlist, comparable
from quant_pipeline.watch.latest_revision import Sighting, check_model

GENERATES_TEXT = (None, "text-generation", "image-text-to-text")
# A pattern's model is checked when its listed commit changes, and this often if it had a problem.
RECHECK_SECONDS = 24 * 3600


class Organisation(BaseModel):
    # Each model's commit and count of parameters.
    models: dict[str, tuple[str, int]] = {}
    # A long listing takes several ticks, so the models seen so far and the next page are kept.
    met: list[str] = []
    next_page: str | None = None
    problem: str | None = None
    checked: float = 0


class Stuck(BaseModel):
    """Why a model's format is not as the watch list says."""

    model: str
    format: str
    message: str
    # If a run was refused or failed a check, the digest of its inputs.
    inputs: str | None = None
    # Whether the message is that of a run, which has told the webhook itself.
    from_run: bool = False


class Survey(BaseModel):
    sightings: dict[str, Sighting] = {}
    organisations: dict[str, Organisation] = {}
    # After the hub reports a rate limit, no requests are sent to it until this time.
    paused_until: float = 0
    # What the latest tick could not put right.
    stuck: list[Stuck] = []

    def watched(self, watchlist: Watchlist) -> dict[str, list[Entry]]:
        """Map the `comparable` name of each model that the list names or matches to its entries."""
        found = {
            comparable(entry.model): watchlist.entries_for(entry.model)
            for entry in watchlist.entries
            if not entry.is_pattern
        }
        for organisation in self.organisations.values():
            for name, (_, size) in organisation.models.items():
                entries = watchlist.entries_for(name)
                if fitting := [e for e in entries if size <= (e.rules.max_parameters or size)]:
                    found.setdefault(comparable(name), fitting)
        return found

    def problems(self) -> dict[str, str]:
        listings = {name: org.problem for name, org in self.organisations.items() if org.problem}
        return listings | {s.name: s.problem for s in self.sightings.values() if s.problem}


def load_survey(store: Store) -> Survey:
    """Read the stored survey. A missing or damaged one starts empty, since it can be rebuilt."""
    with explain_storage_faults(store.url):
        try:
            return Survey.model_validate(read_json(store.root / "survey.json"))
        except ValidationError:
            return Survey()


def update_survey(store: Store, watchlist: Watchlist, seconds: float) -> Survey:
    """Check the least recently checked models, within `seconds` and `checks_per_tick`."""
    survey, deadline = load_survey(store), time.monotonic() + seconds
    # Listings get half of the time and the checks at most, so that they never starve the models.
    pages = _list_organisations(survey, watchlist, time.monotonic() + seconds / 2)
    _check_models(survey, watchlist, max(1, watchlist.checks_per_tick - pages), deadline)
    return survey


def save_survey(store: Store, survey: Survey) -> None:
    with explain_storage_faults(store.url):
        stored = read_json(path := store.root / "survey.json")
        if stored is not None and not (isinstance(stored, dict) and "sightings" in stored):
            cause = f"{path} was not written by quant-pipeline, so it won't be replaced."
            raise Refusal(cause, "Move it, or choose another store.")
        write_json(path, survey.model_dump())


def _list_organisations(survey: Survey, watchlist: Watchlist, deadline: float) -> int:
    """Read pages of the patterns' organisations from the hub, and return how many were read."""
    names = {entry.organisation.lower(): entry.organisation for entry in watchlist.patterns}
    known = {key: survey.organisations.get(key, Organisation()) for key in names}
    survey.organisations = known
    waiting, pages = sorted(known, key=lambda key: known[key].checked), 0
    while waiting and pages < max(1, watchlist.checks_per_tick // 2):
        if time.monotonic() > deadline or time.time() < survey.paused_until:
            break
        organisation = known[waiting[0]]
        pages += 1
        try:
            _read_page(names[waiting[0]], organisation)
        except hub_api.RateLimited as limit:
            survey.paused_until = time.time() + limit.seconds
            break
        except Refusal as refusal:
            organisation.problem, organisation.next_page = refusal.cause, None
        if organisation.next_page is None:
            organisation.checked, organisation.met = time.time(), []
            waiting.pop(0)
    return pages


def _read_page(name: str, organisation: Organisation) -> None:
    page, organisation.next_page = hub_api.list_models(name, organisation.next_page)
    for model in page:
        if model.safetensors and model.pipeline_tag in GENERATES_TEXT:
            organisation.models[model.id] = (str(model.sha), model.safetensors.total)
            organisation.met.append(model.id)
    if organisation.next_page is None:
        listed = organisation.models
        organisation.models = {model: listed[model] for model in organisation.met}
        organisation.problem = None if listed else f"The hub lists no language models of {name}."


def _check_models(survey: Survey, watchlist: Watchlist, checks: int, deadline: float) -> None:
    watched = survey.watched(watchlist)
    listed = {
        comparable(name): (name, commit)
        for organisation in survey.organisations.values()
        for name, (commit, _) in organisation.models.items()
    }
    known = survey.sightings = {
        key: survey.sightings.get(key) or Sighting(name=listed.get(key, [entries[0].model])[0])
        for key, entries in watched.items()
    }

    def is_due(key: str) -> bool:
        if is_on_hub(key) and time.time() < survey.paused_until:
            return False
        if not watched[key][0].is_pattern or known[key].revision != listed[key][1]:
            return True
        return bool(known[key].problem) and time.time() > known[key].checked + RECHECK_SECONDS

    def check(key: str) -> Sighting | None:
        if not is_due(key):
            return None
        is_named = not all(entry.is_pattern for entry in watched[key])
        try:
            return check_model(known[key], watched[key][0].revision, is_named)
        except hub_api.RateLimited as limit:
            survey.paused_until = time.time() + limit.seconds
            return None

    due = sorted(filter(is_due, watched), key=lambda key: known[key].checked)[:checks]
    known |= {key: sighting for key, sighting in within(deadline, check, due) if sighting}
