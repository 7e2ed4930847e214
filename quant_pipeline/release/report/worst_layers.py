"""Find the decoder layers that lose the most quality, and the --layer option that helps each."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise

from quant_pipeline.formats import FORMATS, SOURCE
from quant_pipeline.formats.pins import Pin
from quant_pipeline.schema.facts import Facts

SHOWN = 5


@dataclass(frozen=True)
class WorstLayer:
    index: int
    # This layer's share of the total cost of the layers that could use a higher-precision format.
    share: float
    pin: str


def worst_layers(facts: Facts) -> list[WorstLayer]:
    """Rank layers by the search's scores or, without a search, by the squared error each adds."""
    groups = [
        group for group in facts.get("search", {}).get("groups", []) if group["format"] != SOURCE
    ]
    formats: dict[int, set[str]] = defaultdict(set)
    for group in groups:
        formats[group["layer"]].add(group["format"])
    costs: Counter[int] = Counter()
    if has_scores(facts):
        for group in groups:
            if group["format"] == facts["recipe"]["recipe"]["format"]:
                costs[group["layer"]] += group.get("gain", 0)  # type: ignore[assignment]
    else:
        errors = pairwise([0, *facts.get("load_test", {}).get("layer_error", [])])
        costs.update({n: new**2 - old**2 for n, (old, new) in enumerate(errors) if n in formats})  # type: ignore[misc]
    costs = +costs

    def pin(index: int) -> str:
        narrowest = min((FORMATS[name] for name in formats[index]), key=lambda f: f.weights.bits)
        return str(Pin(f"layers.{index}", narrowest.wider))

    return [WorstLayer(n, cost / costs.total(), pin(n)) for n, cost in costs.most_common(SHOWN)]


def has_scores(facts: Facts) -> bool:
    return "recipe" in facts and any(
        "gain" in group for group in facts.get("search", {}).get("groups", [])
    )
