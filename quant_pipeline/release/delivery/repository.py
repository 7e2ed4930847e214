"""Delivers a release to the Hugging Face hub in one commit, so the branch never mixes two."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, errors
from huggingface_hub.utils import validate_repo_id

from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.fs.digests import file_digest
from quant_pipeline.fs.files import read_json
from quant_pipeline.hub import hub_api
from quant_pipeline.process.progress import track
from quant_pipeline.release.delivery.record import (
    ANOTHER,
    RECORD,
    Record,
    Sender,
    Served,
    has_digests,
    new_record,
    refuse_other_files,
    refuse_other_release,
    served_files,
)
from quant_pipeline.store.artifacts import Artifact

# The hub creates this file in every new repository.
ATTRIBUTES = ".gitattributes"


def check_repository(name: str, sender: Sender, public: bool) -> None:
    """Check write access by creating the repository, which stays private while empty."""
    _open(name, sender, public)


def files_in_repository(name: str, sender: Sender, public: bool) -> Served:
    """Return the released files that the repository holds, or refuse as a delivery would."""
    try:
        info = hub_api.describe(name, None)
    except Unavailable:
        raise
    except Refusal:  # The hub gives one answer for a missing repository and for a forbidden one.
        return {}
    record = _refuse_unless_ours(name, info, sender, public)
    return {} if public and info.private else served_files(record, _files(info))


def repository_paths(files: Iterable[str], layout: str) -> dict[str, str]:
    """Map each path in a repository to the release's file. `layout` goes to the root."""
    paths = {file.removeprefix(f"{layout}/"): file for file in files}
    paths.pop(ATTRIBUTES, None)
    return paths


def commit_release(release: Artifact, name: str, sender: Sender, layout: str, public: bool) -> str:
    """Commit a release and return the commit id. `layout` goes to the root, where loaders look."""
    (info, written), api = _open(name, sender, public), HfApi()
    paths = repository_paths(release.files, layout)
    record = new_record(sender, {path: release.files[file] for path, file in paths.items()})
    with _writing(name), _made_public(name) if public and info.private else nullcontext():
        added = []
        # The hub keeps each LFS file that it has received, so an interrupted upload resumes.
        for path in track(paths, "Uploading", unit="files"):
            added.append(CommitOperationAdd(path, release.folder / paths[path]))
            if file_digest(release.folder / paths[path]) != record["files"][path]:
                raise Unavailable(f"{paths[path]} has changed in the store.", "Run it again.")
            if path.endswith(".safetensors"):
                api.preupload_lfs_files(name, added[-1:], free_memory=False)
        added.append(CommitOperationAdd(RECORD, json.dumps(record, indent=1).encode()))
        stale = sorted((_files(info) & written) - paths.keys())
        commit = api.create_commit(
            name,
            [*added, *map(CommitOperationDelete, stale)],
            commit_message=_title(record),
            # The hub rejects the commit if anyone has made another since we looked.
            parent_commit=info.sha,
        )
    return commit.oid


@contextmanager
def _made_public(name: str) -> Iterator[None]:
    """Make a repository public for an upload, and private again if the upload fails.

    Files that are uploaded to a private repository count against its owner's private storage quota.
    They are not listed until they are committed.
    """
    HfApi().update_repo_settings(name, private=False)
    try:
        yield
    except BaseException:
        HfApi().update_repo_settings(name, private=True)
        raise


def _title(record: Record) -> str:
    return f"Release {record['model']} in {record['format']}"


def _open(name: str, sender: Sender, public: bool) -> tuple[ModelInfo, set[str]]:
    """Create the repository if necessary, and refuse one that this run may not replace.

    Return its head and the names of the files that our last release put there.
    """
    try:
        validate_repo_id(name)
    except errors.HFValidationError as error:
        raise Refusal(f"The hub takes no repository named {name!r}.", str(error)) from None
    with _writing(name):
        HfApi().create_repo(name, private=True, exist_ok=True)
        HfApi().auth_check(name, write=True)
    info = hub_api.describe(name, None)
    return info, set(_refuse_unless_ours(name, info, sender, public)["files"])


def _refuse_unless_ours(name: str, info: ModelInfo, sender: Sender, public: bool) -> Record:
    record: Record = {"files": {}}
    if RECORD in _files(info):
        record = read_json(hub_api.download(name, str(info.sha), RECORD))
        refuse_other_release(name, RECORD, record, sender)
    elif not (info.private or public or _files(info)):
        raise Refusal(f"{name} is public.", "Add --public, or make the repository private.")
    _refuse_other_files(name, info, record, sender)
    return record


def _refuse_other_files(name: str, info: ModelInfo, record: Record, sender: Sender) -> None:
    @cache
    def large_files() -> dict[str, str]:
        details = HfApi().model_info(name, revision=info.sha, files_metadata=True)
        return {file.rfilename: file.lfs.sha256 for file in details.siblings or [] if file.lfs}

    @cache
    def as_released() -> set[tuple[str, tuple[str, int]]]:
        """Return the files that have not changed since our last commit."""
        commits = HfApi().list_repo_commits(name, revision=info.sha)
        last_commit = next(
            (commit.commit_id for commit in commits if commit.title == _title(record)), None
        )
        released = hub_api.list_commit(name, last_commit) if last_commit else {}
        return released.items() & hub_api.list_commit(name, str(info.sha)).items()

    def unchanged(file: str) -> bool:
        # The hub knows a large file's SHA-256, so only small files are downloaded.
        digest = large_files().get(file) or file_digest(hub_api.download(name, str(info.sha), file))
        if has_digests(record):
            return bool(digest == record["files"][file])
        return sender.has_released(digest) or file in dict(as_released())

    with hub_api.explain_hub_errors(name):
        refuse_other_files(name, _files(info) - {RECORD}, record["files"], unchanged)


def _files(info: ModelInfo) -> set[str]:
    return {file.rfilename for file in info.siblings or []} - {ATTRIBUTES}


@contextmanager
def _writing(name: str) -> Iterator[None]:
    """Turn the errors of a write to the repository `name` into refusals."""
    with hub_api.explain_hub_errors(name):
        try:
            yield
        except errors.HfHubHTTPError as error:
            status, reason = error.response.status_code, hub_api.quoted_reason(error)
            if re.search(r"storage (limit|quota)|quota (exceeded|reached)", str(error), re.I):
                raise Unavailable(
                    f"The owner of {name} has run out of storage on the hub.{reason}",
                    "Free some storage or raise the quota. A repository that is published with "
                    "--public uses none of the private quota.",
                ) from None
            if status in (401, 403, 404):
                fix = "Set HF_TOKEN to a token that may write to it, and check the organisation."
                raise Unavailable(f"You may not write to {name}.{reason}", fix) from None
            if status in (409, 412):
                cause = f"Someone else committed to {name} during the upload."
                raise Unavailable(cause, "Run it again; what was uploaded is kept.") from None
            if status in (400, 413, 422):
                raise Refusal(
                    f"The hub won't take the release as {name}.{reason}", ANOTHER
                ) from None
            raise
        except (RuntimeError, ValueError) as error:  # The client raises these for a failed file.
            cause = f"Uploading to {name} failed: {str(error)[:300].rstrip('.')}."
            raise Unavailable(cause, "Run it again; what was uploaded is kept.") from error
