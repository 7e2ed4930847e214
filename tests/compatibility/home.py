"""The home folder of an earlier release: where it is kept, and the requests that filled it."""

import json
import tarfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from click.testing import CliRunner
from huggingface_hub import constants

from quant_pipeline.cli.main import main
from tests.mock_hub import MockHub, serve

RECORDS = Path(__file__).with_name("records")
# Where a home folder stood when it was written.
ORIGIN = "/tmp/recorded"
# Keys hold a model's name. A hub id stays the same wherever the folder is unpacked.
MODEL = "tiny/llama"


def unpack(record, folder):
    """Move a recorded home to `folder`, and return what its release printed about it."""

    def moved(file):
        return file.read_text().replace(ORIGIN, str(folder))

    with tarfile.open(record / "home.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    # A home can't move by itself: pointers hold their checkpoints' paths. Nothing else is edited.
    for pointer in folder.glob("home/store/published/*/*/*.json"):
        pointer.write_text(moved(pointer))
    return json.loads(moved(record / "printed.json"))


@contextmanager
def using(folder):
    """Commands use the home in `folder`, and find its model on a hub on loopback."""
    hub = MockHub()
    hub.commit(MODEL, {file.name: file.read_bytes() for file in (folder / "model").iterdir()})
    with (
        serve(lambda _, path, body: hub.answer(path)) as url,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.chdir(folder)
        patch.setenv("QUANT_PIPELINE_HOME", str(folder / "home"))
        for name in ("VLLM", "TRTLLM"):
            patch.delenv(f"QUANT_PIPELINE_ENGINE_{name}", raising=False)
        # The variables are for child processes. This one has read them already.
        patch.setenv("HF_ENDPOINT", url)
        patch.setenv("HF_HOME", str(folder / "hub-cache"))
        patch.setattr(constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "HF_HUB_CACHE", str(folder / "hub-cache"))
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield


def printed_by(command):
    """The objects that a command prints with --json. It must succeed."""
    done = CliRunner().invoke(main, [*command.split(), "--json"], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return [json.loads(line) for line in done.stdout.splitlines()]
