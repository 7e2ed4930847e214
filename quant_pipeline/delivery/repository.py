"""A release on the Hugging Face hub: one commit, so that the branch is never part of each."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, errors
from huggingface_hub.utils import validate_repo_id

from quant_pipeline.delivery.folder import ANOTHER, RECORD
from quant_pipeline.delivery.owner import refuse_other_release
from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.fs.files import list_files, read_json
from quant_pipeline.hub import hub_api
from quant_pipeline.progress import track

# The hub puts it in every new repository.
ATTRIBUTES = ".gitattributes"


def check_repository(name: str, owner: dict[str, str], public: bool) -> None:
    """Only making it tells whether we may. It stays private until it holds a release."""
    _open(name, owner, public)


def commit_release(
    folder: Path, name: str, owner: dict[str, str], layout: str, public: bool
) -> str:
    """`layout` goes to the root, where loaders look. Returns the commit."""
    info, api = _open(name, owner, public), HfApi()
    paths = {file.removeprefix(f"{layout}/"): folder / file for file in list_files(folder)}
    paths.pop(ATTRIBUTES, None)
    record = json.dumps({**owner, "files": sorted(paths)}, indent=1).encode()
    with _writing(name):
        added = []
        # The hub keeps each large file that it has got, so an interrupted upload resumes.
        for path in track(paths, "Uploading", unit="files"):
            added.append(CommitOperationAdd(path, paths[path]))
            if path.endswith(".safetensors"):
                api.preupload_lfs_files(name, added[-1:], free_memory=False)
        stale = [CommitOperationDelete(one) for one in sorted(_files(info) - {*paths, RECORD})]
        commit = api.create_commit(
            name,
            [*added, CommitOperationAdd(RECORD, record), *stale],
            commit_message=f"Release {owner['model']} in {owner['format']}",
            parent_commit=info.sha,
        )
        if public and info.private:
            api.update_repo_settings(name, private=False)
    return commit.oid


def _open(name: str, owner: dict[str, str], public: bool) -> ModelInfo:
    try:
        validate_repo_id(name)
    except errors.HFValidationError as error:
        raise Refusal(f"The hub takes no repository named {name!r}.", str(error)) from None
    with _writing(name):
        HfApi().create_repo(name, private=True, exist_ok=True)
        HfApi().auth_check(name, write=True)
    info = hub_api.describe(name, None)
    ours = {RECORD}
    if RECORD in _files(info):
        record = read_json(hub_api.download(name, str(info.sha), RECORD))
        refuse_other_release(name, record, owner)
        ours.update(record["files"])
    elif not (info.private or public or _files(info)):
        raise Refusal(f"{name} is public.", "Add --public, or make the repository private.")
    if foreign := _files(info) - ours:
        raise Refusal(f"{name} holds {min(foreign)}, which no earlier --output put there.", ANOTHER)
    return info


def _files(info: ModelInfo) -> set[str]:
    return {file.rfilename for file in info.siblings or []} - {ATTRIBUTES}


@contextmanager
def _writing(name: str) -> Iterator[None]:
    with hub_api.explain_hub_errors(name):
        try:
            yield
        except errors.HfHubHTTPError as error:
            status, said = error.response.status_code, hub_api.quoted_reason(error)
            if status in (401, 403, 404):
                fix = "Set HF_TOKEN to a token that may write to it, and check the organisation."
                raise Unavailable(f"You may not write to {name}.{said}", fix) from None
            if status in (400, 413, 422):
                raise Refusal(f"The hub won't take the release as {name}.{said}", ANOTHER) from None
            raise
        except (RuntimeError, ValueError) as error:  # What the client makes of a failed file.
            cause = f"Uploading to {name} failed: {str(error)[:300].rstrip('.')}."
            raise Unavailable(cause, "Run it again; what was uploaded is kept.") from error
