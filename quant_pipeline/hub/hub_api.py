"""Call the Hugging Face hub, and turn its errors into refusals that a user can act on."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import httpx2
from huggingface_hub import HfApi, ModelInfo, RepoFile, constants, errors, get_session
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, parse_ratelimit_headers

from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.fs.faults import explain_storage_faults

TIMEOUT_SECONDS = 15
LISTED_FIELDS = ["sha", "safetensors", "pipeline_tag"]


class RateLimited(Unavailable):
    def __init__(self, seconds: int) -> None:
        super().__init__(
            "The hub's rate limit is used up.",
            f"Try again in {seconds} seconds, or set HF_TOKEN for a higher limit.",
        )
        self.seconds = seconds


@contextmanager
def explain_hub_errors(model: str) -> Iterator[None]:
    # Some of the client's calls take no timeout, and would otherwise wait for ever.
    get_session().timeout = httpx2.Timeout(4 * TIMEOUT_SECONDS)
    try:
        yield
    except errors.HfHubHTTPError as error:
        raise _explain(model, error) from None
    except errors.LocalEntryNotFoundError as error:
        # A download wraps the hub's real response in a "not in the cache" error.
        if isinstance(error.__cause__, errors.HfHubHTTPError):
            raise _explain(model, error.__cause__) from None
        raise _unreachable(model, error) from None
    except (httpx2.RequestError, errors.OfflineModeIsEnabled, json.JSONDecodeError) as error:
        raise _unreachable(model, error) from None


def quoted_reason(error: errors.HfHubHTTPError) -> str:
    message = " ".join(str(error.server_message or "").split())[:300].rstrip(".")
    return f' The hub says: "{message}".' if message else ""


def _explain(model: str, error: errors.HfHubHTTPError) -> Refusal:
    response, reason = error.response, quoted_reason(error)
    if isinstance(error, errors.GatedRepoError):
        return Refusal(
            f"{model} is gated, and you have no access to it yet.{reason}",
            f"Accept its terms at https://huggingface.co/{model}, and set HF_TOKEN.",
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return Refusal(f"{model} has no such revision.", "Give a branch, tag or commit after @.")
    if response.status_code == 429:
        limit = parse_ratelimit_headers(response.headers)
        after = response.headers.get("Retry-After", "")
        if after.isdecimal():
            return RateLimited(int(after))
        return RateLimited(limit.reset_in_seconds if limit else 300)
    if isinstance(error, errors.EgressLimitError):
        return Unavailable(f"The download limit is used up.{reason}", "Try again later.")
    if response.status_code == 403:
        return Refusal(
            f"You may not read {model}.{reason}",
            "Set HF_TOKEN to a token whose scope covers this repository.",
        )
    # A missing repository also gets a 401, but its message mentions a username and password.
    if response.status_code == 401 and re.search("credentials|token", reason, re.IGNORECASE):
        return Refusal(
            f"The credentials for {model} were rejected.{reason}", "Set a valid HF_TOKEN."
        )
    if response.status_code in (400, 401, 404):
        return Refusal(
            f"{model} is neither a folder nor a model that the hub lets you read.",
            "Check the spelling (organisation/name); a private model needs a valid HF_TOKEN.",
        )
    cause = f"The hub answered {response.status_code} for {model}.{reason}"
    return Unavailable(cause, "Try again later.")


def _unreachable(model: str, error: Exception) -> Unavailable:
    return Unavailable(
        f"The hub can't be reached for {model} ({type(error).__name__}).",
        "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, or give a local folder.",
    )


def describe(model: str, revision: str | None) -> ModelInfo:
    """Return the hub's spelling of `model`, and the commit that `revision` points to now."""
    with explain_hub_errors(model):
        return HfApi().model_info(model, revision=revision, timeout=TIMEOUT_SECONDS)


def refuse_without_access(model: str) -> None:
    """Refuse a model that the user may not read. `HfApi.auth_check` would have no timeout."""
    _get(model, f"models/{model}/auth-check")


def list_models(organisation: str, page: str | None) -> tuple[list[ModelInfo], str | None]:
    """Return one page of an organisation's models, newest first, and the next page's query.

    `HfApi.list_models` is not used, because it can't stop between pages and sleeps through a rate
    limit.
    """
    first = {"author": organisation, "sort": "createdAt", "expand": LISTED_FIELDS}
    response = _get(organisation, f"models?{page or urlencode(first, doseq=True)}")
    next_url = response.links.get("next", {}).get("url")
    return [ModelInfo(**item) for item in response.json()], next_url and urlsplit(next_url).query


def _get(subject: str, path: str) -> httpx2.Response:
    url = f"{HfApi().endpoint}/api/{path}"
    with explain_hub_errors(subject):
        response = get_session().get(url, headers=build_hf_headers(), timeout=TIMEOUT_SECONDS)
        hf_raise_for_status(response)
    return response


def list_commit(model: str, commit: str) -> dict[str, tuple[str, int]]:
    """Return the hash and size of each file in a commit."""
    api = HfApi()
    with explain_hub_errors(model):
        try:
            # Unlike the tree listing, this reports a rate limit instead of sleeping through it.
            found = api.model_info(
                model, revision=commit, files_metadata=True, timeout=TIMEOUT_SECONDS
            )
        except errors.HfHubHTTPError as error:
            # Some mirrors can list the default branch, but give a 404 for that branch's own commit.
            if error.response.status_code != 404 or describe(model, None).sha != commit:
                raise
            found = None
        if found and all(file.blob_id for file in found.siblings or []):
            return {f.rfilename: (str(f.blob_id), f.size or 0) for f in found.siblings or []}
        # Other mirrors omit the hashes from `model_info`, so fall back to the tree listing.
        tree = api.list_repo_tree(model, revision=commit if found else None, recursive=True)
        return {file.path: (file.blob_id, file.size) for file in tree if isinstance(file, RepoFile)}


def describe_tensors(model: str, commit: str, file: str) -> dict[str, tuple[str, list[int]]]:
    """Return each tensor's dtype and shape, downloading only the file's header."""
    try:
        with explain_hub_errors(model):
            header = HfApi().parse_safetensors_file_metadata(
                model, file, revision=commit, timeout=4 * TIMEOUT_SECONDS
            )
    except errors.SafetensorsParsingError as error:
        raise Refusal(
            f"{file} of {model} is not a sound safetensors file.", "Try another revision."
        ) from error
    return {name: (tensor.dtype, tensor.shape) for name, tensor in header.tensors.items()}


def download(model: str, commit: str, name: str) -> Path:
    """Download a file into the standard Hugging Face cache, and return its path."""
    try:
        with explain_storage_faults(constants.HF_HUB_CACHE), explain_hub_errors(model):
            return Path(HfApi().hf_hub_download(model, name, revision=commit))
    except (errors.XetDownloadError, RuntimeError, OSError) as error:
        # Xet's client raises built-in errors, and so does a download that ends early.
        raise Unavailable(
            f"Downloading {name} of {model} failed: {str(error)[:300].rstrip('.')}.",
            "Try again. If Xet's servers are out of reach, set HF_HUB_DISABLE_XET=1.",
        ) from error
