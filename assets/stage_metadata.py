"""Builds the metadata of the four assets that come before `engine_load_test`."""

from dataclasses import replace
from typing import Any

from quant_pipeline.assets.metadata import figures
from quant_pipeline.schema.facts import Facts
from quant_pipeline.schema.request import Request
from quant_pipeline.store.chain import Chain

# The artifacts that each of these assets adds to a chain. The last is the asset's result.
ARTIFACTS = {
    "calibration_dataset": ("recipe", "rehearsal", "task_list", "dataset"),
    "calibrated_model": ("calibration",),
    "mixed_precision_search": ("scores", "search"),
    "exported_checkpoint": ("export",),
}


def chain_up_to(asset: str, chain: Chain) -> Chain:
    """Return the part of `chain` that `asset` and the assets before it made."""
    stages = [stage for made in ARTIFACTS.values() for stage in made]
    kept = stages[: stages.index(ARTIFACTS[asset][-1]) + 1]
    return replace(chain, keys={stage: chain.keys[stage] for stage in kept if stage in chain.keys})


def describe_stage(asset: str, request: Request, facts: Facts) -> dict[str, Any]:
    """Return an asset's figures. `facts` may lack any stage, since `gc` may have removed it."""
    own: Any = facts.get(ARTIFACTS[asset][-1], {})
    linears = facts["recipe"]["recipe"]["linears"] if "recipe" in facts else None
    more: dict[str, dict[str, Any]] = {
        "calibration_dataset": {
            "calibration": ", ".join(request.calibration),
            "linear_layers": linears and len(linears),
        },
        "calibrated_model": {"method": request.method},
        "mixed_precision_search": {
            f"share/{format}": share
            for format, share in facts.get("search", {}).get("formats", {}).items()
        },
        "exported_checkpoint": {
            f"layout/{engine}": name
            for engine, name in facts.get("export", {}).get("layouts", {}).items()
        },
    }
    return figures({**own, **more[asset]})
