from quant_pipeline.schema.findings import Finding, Outcome
from quant_pipeline.schema.request import Request
from quant_pipeline.store.releases import publish

# Large enough for its digest to be remembered.
WEIGHTS = bytes(range(256)) * 8192
FAILED = Outcome(checks={"is_right": [Finding("wrong", "error", "x", "It is wrong.", "Mend it.")]})


def writes(content=WEIGHTS, outcome=None):
    def make(folder):
        (folder / "layout").mkdir(exist_ok=True)
        (folder / "layout" / "weights").write_bytes(content)
        return outcome or Outcome({"size": len(content)})

    return make


def never(folder):
    raise AssertionError("Finished work was done again.")


def facts(kl=0.1, verdict="ran", scored_on="text"):
    return {
        "bits": 8.0,
        "kl": kl,
        "scored_on": scored_on,
        "quality": {"kl": kl, "perplexity": 100 * kl},
        "engines": {"transformers": verdict},
        "layouts": {"transformers": "layout"},
    }


def release(store, revision, model="org/model", format="fp8", kl=0.1, more_facts=None, **options):
    """Publish a checkpoint that holds its revision's name, with one artifact behind it."""
    identity = {"model": model, "format": format, "revision": revision}
    codes = store.build("codes", identity, writes(b"codes"))
    checkpoint = store.build("release", identity, writes(revision.encode()))
    request = Request(**identity, **options)
    kept = facts(kl) | (more_facts or {})
    return publish(store, request, revision, checkpoint, {"codes": codes.key}, kept)
