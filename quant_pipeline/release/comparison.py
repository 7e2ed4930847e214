"""Collect the figures of a model's releases for `quant-pipeline compare`."""

from typing import Any

from quant_pipeline.release.report.figures import engines_of, headline_numbers
from quant_pipeline.release.summary import headline_facts
from quant_pipeline.schema.facts import Facts, facts_of
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.schema.request import Request
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.releases import Release, all_current
from quant_pipeline.watch.recipes import RECIPE

Entry = dict[str, Any]


def published_entries(store: Store, model: str) -> list[Entry]:
    """Describe the published release of each format, with the smallest first."""
    return _smallest_first([_describe(store, release) for release in all_current(store, model)])


def stored_entries(store: Store, model: str) -> list[Entry]:
    """Describe the release of every stored recipe, including trials.

    Each entry also has the `options` in which the recipes differ, and whether it is `published`.
    """
    current = all_current(store, model)
    releases = stored_releases(store, model)
    requests = [Request.from_stored(release.request) for release in releases]
    differing = [
        name for name in RECIPE if len({repr(getattr(request, name)) for request in requests}) > 1
    ]
    return _smallest_first(
        [
            _describe(store, release)
            | {"published": release in current, "options": request.model_dump(include={*differing})}
            for release, request in zip(releases, requests, strict=True)
        ]
    )


def stored_releases(store: Store, model: str) -> list[Release]:
    """Return one release for each stored recipe, and the published one where there is one."""
    releases = (*_assembled_releases(store, model), *all_current(store, model))
    return [*{_recipe_of(release): release for release in releases}.values()]


def _assembled_releases(store: Store, model: str) -> list[Release]:
    found = []
    for key in store.keys("release"):
        manifest = store.manifest("release", key)
        if manifest and (request := manifest.identity["request"])["model"].lower() == model.lower():
            inputs, url = manifest.identity["inputs"], store.url_of("release", key)
            facts = headline_facts(_facts(store, inputs))
            checkpoints = {layout: f"{url}/{layout}" for layout in facts["layouts"].values()}
            names = (request["model"], request["format"], request["revision"], "", "release", key)
            found.append(Release(*names, checkpoints, inputs, request, dict(facts)))
    return found


def _recipe_of(release: Release) -> str:
    """Return a value that is equal for releases with the same format, export and options."""
    options = Request.from_stored(release.request).model_dump(include={*RECIPE})
    return repr([release.format, release.artifacts.get("export"), options])


def _smallest_first(entries: list[Entry]) -> list[Entry]:
    return sorted(
        entries, key=lambda entry: (entry.get("bits", 0), entry["format"], entry.get("kl", 0))
    )


def _facts(store: Store, keys: dict[str, str]) -> Facts:
    stages = keys.keys() & {"dataset", "export", "load_test", "tasks"}
    return facts_of({stage: store.outcome(stage, keys[stage]) or Outcome() for stage in stages})


def _describe(store: Store, release: Release) -> Entry:
    facts = _facts(store, release.artifacts)
    # Fall back on the figures in the pointer, since `gc` may have removed the stages' artifacts.
    from_pointer = headline_numbers(facts_of({"load_test": Outcome(release.facts)}))
    levels = [level for engine in engines_of(facts).values() for level in engine.get("load") or []]
    return {
        "model": release.model,
        "format": release.format,
        "revision": release.revision,
        "method": release.request["method"],
        "layer": release.request.get("layer", []),
        **from_pointer | headline_numbers(facts),
        "tokens_per_second": max((level["tokens_per_second"] for level in levels), default=None),
        "engines": release.facts.get("engines", {}),
        "evidence": release.facts.get("evidence", {}),
        "text": facts.get("dataset", {}).get("held_out_digest") or release.artifacts.get("dataset"),
        "tasks": release.facts.get("tasks", {}),
        "answers": release.facts.get("answers"),
        "checkpoint": next(iter(release.checkpoints.values()), None),
        "checkpoints": release.checkpoints,
    }
