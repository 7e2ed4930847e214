"""What each of the hub's faults means to a user."""

import socket

import hf_xet
import pytest
from huggingface_hub import HfApi, constants, errors

from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.hub import hub_api
from tests.mock_hub import hub as hub
from tests.mock_hub import model_files


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("Data processing error: CAS service error"),
        ConnectionError("Network error"),
        hf_xet.XetAuthenticationError("The token has expired"),
        errors.XetDownloadError("No connection info"),
        OSError("Consistency check failed"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_failed_download_is_a_passing_outage(hub, monkeypatch, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(HfApi, "hf_hub_download", fail)
    with pytest.raises(Unavailable, match=str(error)):
        hub_api.download("org/model", "0" * 40, "model.safetensors")


@pytest.mark.parametrize(
    ("status", "reason"),
    [
        (403, "Enable access to public gated repositories in your fine-grained token settings"),
        (403, "Access to this resource is disabled."),
        (401, "Invalid credentials in Authorization header"),
    ],
)
def test_a_denial_gives_the_hubs_own_reason(hub, status, reason):
    hub.answer = lambda _: (status, {"X-Error-Message": reason}, b"")
    for call in (
        lambda: hub_api.describe("org/model", None),
        lambda: hub_api.refuse_without_access("org/model"),
        lambda: hub_api.download("org/model", "0" * 40, "config.json"),
    ):
        with pytest.raises(Refusal, match=reason) as caught:
            call()
        assert "spelling" not in str(caught.value)
        assert not isinstance(caught.value, Unavailable)


def test_a_proxys_page_is_an_outage(hub):
    hub.answer = lambda _: (200, {}, b"<html>Sign in</html>")
    with pytest.raises(Unavailable):
        hub_api.describe("org/model", None)


def test_a_hub_that_never_answers_is_given_up_on(hub, monkeypatch):
    monkeypatch.setattr(hub_api, "TIMEOUT_SECONDS", 0.02)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(Unavailable, match="Timeout"):
            hub_api.refuse_without_access("org/model")
        with pytest.raises(Unavailable, match="Timeout"), hub_api.explain_hub_errors("org/model"):
            HfApi().get_paths_info("org/model", "config.json")
    hub_api.get_session().timeout = None


def test_a_mirror_that_lists_only_its_branch_serves_that_commit_alone(hub, monkeypatch):
    old, new = (hub.commit("org/model", model_files(seed)) for seed in (0, 1))
    answer = hub.answer

    def mirror(url):
        if "/tree/main" in url:
            return 200, {}, b'[{"type": "file", "path": "config.json", "size": 2, "oid": "ab"}]'
        return (404, {}, b"") if old in url or new in url else answer(url)

    monkeypatch.setattr(hub, "answer", mirror)
    assert hub_api.list_commit("org/model", new) == {"config.json": ("ab", 2)}
    with pytest.raises(Refusal):
        hub_api.list_commit("org/model", old)
