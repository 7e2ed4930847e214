"""The reconciler, which closes the difference between what should be and what is.

    The watch list says which checkpoints should be published.   A `quantize` run makes one.
    A pointer says which release its output should hold.         A `deliver` run copies it.
    A pointer says which release Dagster should show.            An event reports it.

It compares states and never asks what caused a difference, so a new revision, a rollback, a lost
output and a killed run need no code of their own.
"""

import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import dagster as dg
from filelock import Timeout

from quant_pipeline.assets.automation.launching import Launches, Memory
from quant_pipeline.assets.partitions import partition_key
from quant_pipeline.assets.release_events import report_release, shows_release
from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.fs.digests import value_digest
from quant_pipeline.hub.hub_api import RateLimited
from quant_pipeline.release.delivery.following import watched_request
from quant_pipeline.release.delivery.outputs import is_delivered, read_output
from quant_pipeline.schema.output_names import HUB
from quant_pipeline.schema.request import Request
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.releases import Pointer, Release, all_pointers, current, publishing
from quant_pipeline.watch.deadlines import within
from quant_pipeline.watch.entries import Watchlist
from quant_pipeline.watch.survey import Stuck, Survey, save_survey, update_survey
from quant_pipeline.watch.targets import Target, is_published, list_targets
from quant_pipeline.watch.watchlist import load_watchlist

# Dagster allows a tick 60 seconds. Each part of a tick ends this long after the tick began.
SURVEY_SECONDS, INSPECTION_SECONDS, EVENT_SECONDS, TICK_SECONDS = 15, 25, 32, 40
LOST_ROLLBACK = (
    "The files of the release that was restored are missing or damaged. Choose another with "
    "`rollback --to`."
)

ModelAndFormat = tuple[str, str]


@dataclass(frozen=True)
class Inspection:
    """What was found of one current release, in the store and in its output."""

    is_stored: bool = True
    is_delivered: bool = True
    # Why the output can't be read, or can't take a release.
    obstacle: str | None = None
    # A run or a rollback is updating the output and the pointer, so they are bound to differ.
    is_moving: bool = False


@dataclass
class Tick:
    store: Store
    watchlist: Watchlist
    survey: Survey
    launches: Launches
    began: float
    obstacles: dict[ModelAndFormat, str] = field(default_factory=dict)

    def is_past(self, seconds: float) -> bool:
        return time.monotonic() > self.began + seconds


def reconcile(
    instance: dg.DagsterInstance, store: Store, memory: Memory, delivers: bool = True
) -> tuple[list[dg.RunRequest], str]:
    """Report the events that Dagster lacks, and return the runs that are due, or why none is."""
    began, idle = time.monotonic(), "No models are watched."
    try:
        watchlist = load_watchlist()
    except Refusal as mistake:  # The pointers still say what Dagster should show.
        watchlist, idle = Watchlist(), str(mistake)
    survey = update_survey(store, watchlist, SURVEY_SECONDS) if watchlist.entries else Survey()
    launches = Launches(instance, watchlist, memory, survey.stuck, delivers)
    tick = Tick(store, watchlist, survey, launches, began)

    listed, damaged = all_pointers(store)
    pointers = {(each.current.model, each.current.format): each for each in listed}
    lost = _follow_pointers(tick, [pointer.current for pointer in listed], memory)
    for target in list_targets(watchlist, survey):
        name = (target.model, target.format)
        if name in lost or not is_published(pointers.get(name), target):
            _publish(tick, target, pointers.get(name))
        else:
            launches.forget_attempts("quantize", *name)

    if watchlist.entries:
        survey.stuck = [Stuck(model="", format="", message=str(each)) for each in damaged]
        survey.stuck += [
            Stuck(model=model, format=format, message=message)
            for (model, format), message in tick.obstacles.items()
        ]
        survey.stuck += launches.stuck
        save_survey(store, survey)
        idle = "Nothing to launch."
    return launches.requests, idle


def _follow_pointers(tick: Tick, releases: list[Release], memory: Memory) -> set[ModelAndFormat]:
    """Bring outputs and Dagster in line with the pointers. Return the releases to make again."""
    by_fingerprint = {_fingerprint(release, tick.watchlist): release for release in releases}
    verified = dict.fromkeys(each for each in memory.verified if each in by_fingerprint)
    # Inspections cost requests, so a release that was in order is inspected again only in its turn.
    in_turn = list(verified)[: max(1, tick.watchlist.checks_per_tick // 2)]
    others = [each for each in by_fingerprint if each not in verified]
    random.shuffle(others)  # If a tick can't inspect them all, the next starts with others.

    lost = set()
    inspections = within(
        tick.began + INSPECTION_SECONDS,
        lambda fingerprint: _inspect(tick, by_fingerprint[fingerprint]),
        in_turn + others,
    )
    for fingerprint, found in inspections:
        release = by_fingerprint[fingerprint]
        name = (release.model, release.format)
        verified.pop(fingerprint, None)
        if found.is_moving:
            continue
        if found.obstacle:
            tick.obstacles[name] = found.obstacle
        elif not found.is_stored and release.restores:
            # A run would publish the very release that was withdrawn.
            tick.obstacles[name] = LOST_ROLLBACK
        elif not found.is_stored:
            lost.add(name)
        elif not found.is_delivered:
            tick.launches.deliver(tick.store.url, release, fingerprint)
        else:
            tick.launches.forget_attempts("deliver", *name)
        if not tick.is_past(EVENT_SECONDS) and _show(tick, release) and found == Inspection():
            verified[fingerprint] = None
    memory.verified = list(verified)
    return lost


def _fingerprint(release: Release, watchlist: Watchlist) -> str:
    """Return a digest that changes when the pointer moves or its watched output is edited."""
    entry = watchlist.entry_listing(release.model, release.format)
    output = entry and [entry.options.get(name) for name in ("output", "public")]
    return value_digest([release.key, release.number, output])[:10]


def _inspect(tick: Tick, release: Release) -> Inspection:
    """Look at the files of a watched release. Nothing would be done about any other."""
    if not tick.watchlist.entry_listing(release.model, release.format):
        return Inspection()
    request = watched_request(release, tick.watchlist)
    try:
        with _minding_rate_limit(tick, request):
            is_there = request is None or is_delivered(tick.store, request, release)
        if not is_there and _is_moving(tick.store, release):
            return Inspection(is_moving=True)
        return Inspection(tick.store.holds(release.stage, release.key), is_there)
    except (Refusal, OSError) as error:
        return Inspection(obstacle=str(error))


def _is_moving(store: Store, release: Release) -> bool:
    """Return whether this machine is publishing now, or the pointer has moved since it was read."""
    name = (release.model, release.format)
    try:
        with publishing(store, *name).acquire(blocking=False):
            return current(store, *name) != release
    except Timeout:
        return True


@contextmanager
def _minding_rate_limit(tick: Tick, request: Request | None) -> Iterator[None]:
    """Ask nothing of an output on the hub while its rate limit is used up."""
    paused = Unavailable("The hub's rate limit is used up.", "Its outputs have to wait.")
    if request and str(request.output).startswith(HUB) and time.time() < tick.survey.paused_until:
        raise paused
    try:
        yield
    except RateLimited as limit:
        tick.survey.paused_until = time.time() + limit.seconds
        raise paused from None


def _show(tick: Tick, release: Release) -> bool:
    """Make Dagster's latest event name the release, and return whether it does."""
    launches = tick.launches
    if shows_release(launches.instance, release):
        return True
    is_running = launches.is_busy("quantize", release.model, release.format)
    if is_running and not release.restores:
        return False  # The run that has just moved the pointer is about to report that.
    # The earlier assets show the progress of a run under way, so they are left to it.
    report_release(launches.instance, tick.store, release, with_upstream=not is_running)
    return True


def _publish(tick: Tick, target: Target, pointer: Pointer | None) -> None:
    """Launch the run that publishes a target, unless it is bound to be refused."""
    name = (target.model, target.format)
    # The gates compare with what is published, so a newer release makes a failure worth a retry.
    inputs = value_digest([target.inputs, pointer and pointer.last_made.number])
    try:
        partition_key(*name)
        if not tick.launches.may_quantize(target, inputs, is_late=tick.is_past(TICK_SECONDS)):
            return
        if target.options.output:
            fields = {"model": target.model, "revision": target.revision, "format": target.format}
            request = Request.model_validate(target.options.model_dump() | fields)
            with _minding_rate_limit(tick, request):
                read_output(tick.store, request)
    except Refusal as obstacle:
        tick.obstacles[name] = str(obstacle)
    else:
        tick.launches.quantize(target, inputs)
