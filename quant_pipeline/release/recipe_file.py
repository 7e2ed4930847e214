"""Write and read `recipe.yaml`, which has all that reproduces a release and nothing private."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import BaseModel, ValidationError

from quant_pipeline.errors import Refusal
from quant_pipeline.fs.files import replacing
from quant_pipeline.hub.names import is_on_hub, short_name
from quant_pipeline.process.libraries import PIPELINE
from quant_pipeline.release.public_request import public_pins, public_request
from quant_pipeline.schema.request import Options, parse_options
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.chain import Chain
from quant_pipeline.watch.recipes import RECIPE

FILE, FORMAT_VERSION, MAX_BYTES = "recipe.yaml", 1, 1 << 20
# The stages whose work ends up in the weight files.
WEIGHT_STAGES = ("dataset", "calibration", "scores", "search", "export")
UNRECORDED = "unrecorded"
HEADING = "# `quant-pipeline run --recipe recipe.yaml` makes this checkpoint again.\n"


class Text(BaseModel):
    # The digest of all the tokens. The other two fields identify each data source's contents.
    digest: str
    calibration: list[dict[str, Any] | str]
    evaluation: dict[str, Any] | str | None


class RecipeFile(BaseModel):
    recipe_version: int
    # A hub id, or the last part of a path or URL. A folder's `revision` is its files' digest.
    model: str
    kept_in: Literal["hub", "folder", "s3"]
    revision: str
    format: str
    options: dict[str, Any]
    text: Text
    made_on: str
    libraries: dict[str, str]


def write_recipe(folder: Path, store: Store, chain: Chain) -> None:
    request, digest = public_request(store, chain), chain.facts(store)["dataset"]["digest"]
    recipe = RecipeFile(
        recipe_version=FORMAT_VERSION,
        model=short_name(request.model),
        kept_in=kept_in(request.model),
        revision=request.revision,
        format=request.format,
        options=request.model_dump(include=set(RECIPE)),
        text=Text(digest=digest, **public_pins(store, chain)),
        **_provenance(store, chain),
    )
    with replacing(folder / FILE) as draft:
        draft.write_text(HEADING + yaml.safe_dump(recipe.model_dump(), sort_keys=False), "utf-8")


def kept_in(model: str) -> Literal["hub", "folder", "s3"]:
    return "hub" if is_on_hub(model) else "s3" if model.startswith("s3://") else "folder"


def _provenance(store: Store, chain: Chain) -> dict[str, Any]:
    """Return the devices and library versions that made the weights.

    They come from the artifacts' cache keys, because another machine may have done that work.
    """
    found = {stage: store.manifest(stage, key) for stage, key in chain.keys.items()}
    manifests = {stage: manifest for stage in WEIGHT_STAGES if (manifest := found.get(stage))}
    keyed = [
        manifest.identity["libraries"]
        for manifest in manifests.values()
        if "libraries" in manifest.identity
    ]
    # A run may continue from older artifacts, whose keys name no libraries and no device.
    unknown = [UNRECORDED] * (len(manifests) - len(keyed))
    libraries = {
        PIPELINE: _distinct(manifest.made_by or UNRECORDED for manifest in manifests.values())
    } | {
        name: _distinct([*unknown, *(versions[name] for versions in keyed if name in versions)])
        for name in sorted({name for versions in keyed for name in versions})
    }
    # The export only packs the codes, so its device doesn't affect the weights.
    devices = [manifests["calibration"].identity.get("device", UNRECORDED)]
    devices += [
        manifests[stage].identity.get("device") for stage in manifests.keys() & {"scores", "search"}
    ]
    return {"made_on": _distinct(sorted(filter(None, devices))), "libraries": libraries}


def _distinct(values: Iterable[str]) -> str:
    """Join the distinct values, since stages that ran on different workers may have several."""
    return " and ".join(dict.fromkeys(values))


def read_recipe(path: Path) -> RecipeFile:
    """Read and validate a recipe file. `path` may also be the checkpoint folder that holds it."""
    if ":/" in str(path) and not path.exists():
        raise Refusal("--recipe takes a file on this machine, not a URL.", "Download it first.")
    path = path / FILE if path.is_dir() else path
    fix = f"Give --recipe the {FILE} of a release."
    try:
        if path.stat().st_size > MAX_BYTES:
            raise Refusal(f"{path} is too large to be a recipe.", fix)
        recipe = RecipeFile.model_validate(yaml.safe_load(path.read_text("utf-8-sig")))
    except OSError as error:
        raise Refusal(f"{path} can't be read: {error.strerror}.", fix) from None
    except (UnicodeDecodeError, yaml.reader.ReaderError):
        cause = f"{path} is not UTF-8, or it holds a control character."
        raise Refusal(cause, "Save the file as UTF-8.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise Refusal(f"{path} is not YAML: {' '.join(str(error).split())[:300]}.", fix) from None
    except ValidationError as error:
        mistake = error.errors()[0]
        where = ".".join(map(str, mistake["loc"])) or "its top level"
        raise Refusal(
            f"{path} is not a recipe: at {where}, {mistake['msg'].lower()}.", fix
        ) from None
    if recipe.recipe_version > FORMAT_VERSION:
        raise Refusal(f"{path} was written by a newer quant-pipeline.", "Upgrade.")
    # A third party's file must not choose where a release goes, or whether a pointer moves.
    if others := recipe.options.keys() & Options.model_fields.keys() - {*RECIPE}:
        raise Refusal(f"{path} sets {min(others)}, which no recipe holds.", "Remove that line.")
    try:
        parse_options(recipe.options)
    except Refusal as mistake:
        raise Refusal(f"In {path}: {mistake.cause}", mistake.fix) from None
    return recipe
