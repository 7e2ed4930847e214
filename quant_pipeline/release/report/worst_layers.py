"""The decoder layers that cost the most, and the --layer that would widen each."""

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
    # Of what all the layers that could be wider add.
    share: float
    pin: str


def worst_layers(facts: Facts) -> list[WorstLayer]:
    """By the search's scores if there are any, or else by the squared error that each adds."""
    groups = [one for one in facts.get("search", {}).get("groups", []) if one["format"] != SOURCE]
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
        "gain" in one for one in facts.get("search", {}).get("groups", [])
    )
