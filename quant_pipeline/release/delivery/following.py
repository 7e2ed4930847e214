"""Makes a watched model's output follow its pointer, for `rollback` and for the automation."""

from quant_pipeline.release.delivery.outputs import deliver
from quant_pipeline.schema.request import Request
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.releases import Release
from quant_pipeline.watch.entries import Watchlist


def watched_request(release: Release, watchlist: Watchlist) -> Request | None:
    """Return the release's request with the output that the list gives it now, if there is one."""
    entry = watchlist.entry_listing(release.model, release.format)
    if entry is None or not entry.options.get("output"):
        return None
    output = {"output": entry.options["output"], "public": entry.options.get("public", False)}
    return Request.from_stored(release.request | output)


def follow_pointer(store: Store, release: Release, watchlist: Watchlist) -> str | None:
    """Deliver the current release to its watched output, if it has one, and return the URL.

    The caller holds the `publishing` lock, so that no run on this machine moves the pointer.
    """
    if (request := watched_request(release, watchlist)) is None:
        return None
    checkpoint = store.open(release.stage, release.key)
    return deliver(store, request, checkpoint, release.facts["layouts"])["url"]
