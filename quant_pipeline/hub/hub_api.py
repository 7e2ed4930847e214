"""What the Hugging Face hub is asked, and what its errors mean to a user."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import httpx2
from huggingface_hub import HfApi, ModelInfo, RepoFile, errors, get_session
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, parse_ratelimit_headers

from quant_pipeline.errors import Refusal, Unavailable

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
    try:
        yield
    except errors.HfHubHTTPError as error:
        raise _explain(model, error) from None
    except errors.LocalEntryNotFoundError as error:
        # A download hides the hub's answer behind "not in the cache".
        if isinstance(error.__cause__, errors.HfHubHTTPError):
            raise _explain(model, error.__cause__) from None
        raise _unreachable(model, error) from None
    except (httpx2.TransportError, errors.OfflineModeIsEnabled) as error:
        raise _unreachable(model, error) from None


def _explain(model: str, error: errors.HfHubHTTPError) -> Refusal:
    response = error.response
    if isinstance(error, errors.GatedRepoError):
        return Refusal(
            f"{model} is gated, and you have no access to it yet.",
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
    if response.status_code in (400, 401, 403, 404):
        return Refusal(
            f"{model} is neither a folder nor a model that the hub lets you read.",
            "Check the spelling (organisation/name); a private model needs a valid HF_TOKEN.",
        )
    return Unavailable(f"The hub answered {response.status_code} for {model}.", "Try again later.")


def _unreachable(model: str, error: Exception) -> Unavailable:
    return Unavailable(
        f"The hub can't be reached for {model} ({type(error).__name__}).",
        "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, or give a local folder.",
    )


def describe(model: str, revision: str | None) -> ModelInfo:
    """Has the hub's own spelling of `model`, and the commit that `revision` names now."""
    with explain_hub_errors(model):
        return HfApi().model_info(model, revision=revision, timeout=TIMEOUT_SECONDS)


def refuse_without_access(model: str) -> None:
    with explain_hub_errors(model):
        HfApi().auth_check(model)


def list_models(organisation: str, page: str | None) -> tuple[list[ModelInfo], str | None]:
    """One page of an organisation's models, newest first, and the query for the next page.

    `HfApi.list_models` can't stop between pages, and sleeps through a rate limit.
    """
    first = {"author": organisation, "sort": "createdAt", "expand": LISTED_FIELDS}
    url = f"{HfApi().endpoint}/api/models?{page or urlencode(first, doseq=True)}"
    with explain_hub_errors(organisation):
        response = get_session().get(url, headers=build_hf_headers(), timeout=TIMEOUT_SECONDS)
        hf_raise_for_status(response)
    following = response.links.get("next", {}).get("url")
    return [ModelInfo(**item) for item in response.json()], following and urlsplit(following).query


def list_commit(model: str, commit: str) -> dict[str, tuple[str, int]]:
    """Each file's hash and size."""
    api = HfApi()
    with explain_hub_errors(model):
        # Unlike the tree listing, this call reports a rate limit instead of sleeping through it.
        info = api.model_info(model, revision=commit, files_metadata=True, timeout=TIMEOUT_SECONDS)
        siblings = info.siblings or []
        if all(file.blob_id for file in siblings):
            return {file.rfilename: (str(file.blob_id), file.size or 0) for file in siblings}
        # Some mirrors leave the hashes out there.
        tree = api.list_repo_tree(model, revision=commit, recursive=True)
        return {file.path: (file.blob_id, file.size) for file in tree if isinstance(file, RepoFile)}


def locate_tensors(model: str, commit: str, files: list[str]) -> dict[str, str]:
    """The file that holds each tensor. Only the headers are read."""
    places: dict[str, str] = {}
    for file in files:
        try:
            with explain_hub_errors(model):
                header = HfApi().parse_safetensors_file_metadata(
                    model, file, revision=commit, timeout=4 * TIMEOUT_SECONDS
                )
        except errors.SafetensorsParsingError as error:
            raise Refusal(
                f"{file} of {model} is not a sound safetensors file.", "Try another revision."
            ) from error
        places |= dict.fromkeys(header.tensors, file)
    return places


def download(model: str, commit: str, name: str) -> Path:
    """A file in the hub's usual cache, which other tools share."""
    with explain_hub_errors(model):
        return Path(HfApi().hf_hub_download(model, name, revision=commit))
