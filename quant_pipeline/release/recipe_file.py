"""`recipe.yaml`: all that it takes to make a release again, and nothing private."""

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

FILE, FORMAT_VERSION, MOST_BYTES = "recipe.yaml", 1, 1 << 20
# The stages whose work ends up in the weight files.
MAKERS = ("dataset", "calibration", "scores", "search", "export")
UNRECORDED = "unrecorded"
HEADING = "# `quant-pipeline run --recipe recipe.yaml` makes this checkpoint again.\n"


class Text(BaseModel):
    # Of all the tokens, and what pins each source's contents.
    digest: str
    calibration: list[dict[str, Any] | str]
    evaluation: dict[str, Any] | str | None


class RecipeFile(BaseModel):
    recipe_version: int
    # A hub id, or the last name of a folder or URL. A folder's `revision` is its files' digest.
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
    """The devices and libraries in the keys of the stored work, which may not be this machine's."""
    found = {stage: store.manifest(stage, key) for stage, key in chain.keys.items()}
    made = {stage: one for stage in MAKERS if (one := found.get(stage))}
    keyed = [one.identity["libraries"] for one in made.values() if "libraries" in one.identity]
    # A run may continue from older artifacts, whose keys name no libraries and no device.
    unknown = [UNRECORDED] * (len(made) - len(keyed))
    libraries = {PIPELINE: _each(one.made_by or UNRECORDED for one in made.values())} | {
        name: _each([*unknown, *(own[name] for own in keyed if name in own)])
        for name in sorted({name for own in keyed for name in own})
    }
    # The export only packs the codes, so its device leaves no mark on them.
    devices = [made["calibration"].identity.get("device", UNRECORDED)]
    devices += [made[stage].identity.get("device") for stage in made.keys() & {"scores", "search"}]
    return {"made_on": _each(sorted(filter(None, devices))), "libraries": libraries}


def _each(values: Iterable[str]) -> str:
    """Stages that ran on different workers may differ."""
    return " and ".join(dict.fromkeys(values))


def read_recipe(path: Path) -> RecipeFile:
    """`path` may also be the checkpoint's folder."""
    if ":/" in str(path) and not path.exists():
        raise Refusal("--recipe takes a file on this machine, not a URL.", "Download it first.")
    path = path / FILE if path.is_dir() else path
    fix = f"Give --recipe the {FILE} of a release."
    try:
        if path.stat().st_size > MOST_BYTES:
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
    # A stranger's file must not choose where a release goes, or which pointer moves.
    if others := recipe.options.keys() & Options.model_fields.keys() - {*RECIPE}:
        raise Refusal(f"{path} sets {min(others)}, which no recipe holds.", "Remove that line.")
    try:
        parse_options(recipe.options)
    except Refusal as mistake:
        raise Refusal(f"In {path}: {mistake.cause}", mistake.fix) from None
    return recipe
