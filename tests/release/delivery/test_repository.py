import json
import shutil

import pytest
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM

from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.release.delivery.repository import check_repository, commit_release
from quant_pipeline.store.artifacts import Store
from tests.assets.helpers import as_flags, invoke, json_lines
from tests.release.delivery.helpers import SENDER, sender
from tests.writable_hub import hub as hub

pytestmark = pytest.mark.usefixtures("light_runs")


def send(release, public=False, sender=SENDER):
    return commit_release(release, "me/tiny", sender, "layout", public)


def test_a_release_is_one_private_commit_that_replaces_the_last(hub, release, later):
    assert send(release) == send(release) == hub.repositories["me/tiny"].head
    assert len(hub.repositories["me/tiny"].commits) == 2 and hub.repositories["me/tiny"].private
    assert hub.files("me/tiny")["2.safetensors"] == b"first layout/2.safetensors"

    send(later, public=True)
    assert "2.safetensors" not in hub.files("me/tiny") and "report.html" in hub.files("me/tiny")
    assert len(hub.repositories["me/tiny"].commits) == 3 and not hub.repositories["me/tiny"].private


def test_an_upload_that_breaks_off_changes_nothing_and_resumes(hub, release):
    hub.on_upload = lambda _: 400 if hub.uploads else None
    with pytest.raises(Unavailable, match="what was uploaded is kept"):
        send(release, public=True)
    assert [*hub.files("me/tiny")] == [".gitattributes"] and hub.repositories["me/tiny"].private
    hub.on_upload = lambda _: None
    send(release)
    assert len(hub.uploads) == len({*hub.uploads}) == 2


def test_a_full_private_quota_is_named_and_does_not_stop_a_public_release(hub, release):
    hub.has_private_quota = False
    with pytest.raises(Unavailable, match="run out of storage") as refusal:
        send(release)
    assert "--public" in refusal.value.fix and "HF_TOKEN" not in refusal.value.fix
    assert send(release, public=True) == hub.repositories["me/tiny"].head


def test_what_holds_something_else_is_refused(hub, release):
    hub.commit("me/theirs", {"README.md": b"Mine."})
    with pytest.raises(Refusal, match=r"holds README\.md"):
        check_repository("me/theirs", SENDER, True)
    send(release)
    with pytest.raises(Refusal, match="holds org/tiny in fp8"):
        send(release, sender=sender(format="nvfp4"))


def test_an_edit_during_the_upload_is_not_overwritten(hub, release, later):
    def edit(_):
        hub.commit("me/tiny", hub.files("me/tiny") | {"README.md": b"Mine."})

    send(release)
    hub.on_upload = edit
    with pytest.raises(Unavailable, match="Someone else committed"):
        send(later)
    assert hub.files("me/tiny")["README.md"] == b"Mine."


def test_weights_are_not_downloaded_to_be_compared(hub, release, later):
    send(release)
    send(later)
    assert not [url for url in hub.requests if url.endswith(".safetensors")]


def test_a_public_repository_needs_asking_for(hub):
    hub.commit("me/open", {})
    with pytest.raises(Refusal, match="--public"):
        check_repository("me/open", SENDER, False)


def test_from_a_run_to_from_pretrained(hub, model, quick):
    files = {path.name: path.read_bytes() for path in model.iterdir()}
    hub.commit("org/tiny", files | {"README.md": b"---\nlicense: mit\n---\n"})
    run = ["run", "org/tiny", "--format", "fp8", *as_flags(quick), "--json", "--output"]

    refused = invoke(*run, "hf://org/tiny")
    assert refused.exit_code == 2 and "may not write to org/tiny" in refused.stderr
    assert not Store().keys("rehearsal")

    (result,) = json_lines(invoke(*run, "hf://me/{model}-{format}").stdout)
    assert result["output"] == "hf://me/tiny-fp8"
    assert result["serve"] == {"transformers": "transformers serve me/tiny-fp8"}
    card = ModelCard(hub.files("me/tiny-fp8")["README.md"].decode()).data
    assert (card.base_model, card.license) == ("org/tiny", "mit")
    assert AutoModelForCausalLM.from_pretrained("me/tiny-fp8").config.quantization_config


def test_a_trial_replaces_only_another_trial(hub, model, quick):
    def head_after(name, *words):
        words = ["--format", "fp8", "--engine", "vllm", *as_flags(quick), *words]
        words += ["--output", f"hf://{name}"]
        assert invoke("run", model, *words).exit_code == 0
        return hub.repositories[name].head

    published = head_after("me/served")
    assert head_after("me/served", "--exclude", "down_proj", "--trial") == published
    tried = head_after("me/tried", "--exclude", "down_proj", "--trial")
    assert head_after("me/tried", "--exclude", "o_proj", "--trial") != tried


def test_neither_a_trial_nor_a_namesake_replaces_a_release(hub, model, quick, tmp_path):
    entry = {"model": str(model), "formats": "fp8", "output": "hf://me/x-{format}", **quick}
    (tmp_path / "home").mkdir()
    (tmp_path / "home/watch.yaml").write_text(json.dumps({"models": [entry]}))
    assert invoke("run", model).exit_code == 0
    head, there = hub.repositories["me/x-fp8"].head, ["--output", "hf://me/x-fp8"]

    assert "this trial was not delivered" in invoke("run", model, "--trial", *there).stdout
    namesake = shutil.copytree(model, tmp_path / model.name)
    refused = invoke("run", namesake, "--format", "fp8", *as_flags(quick), *there)
    assert "another folder" in refused.stderr and hub.repositories["me/x-fp8"].head == head
