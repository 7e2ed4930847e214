"""Nothing that was made from a source while it changed is committed, or resumed."""

import json
import shutil
from pathlib import Path

import pytest

from quant_pipeline.api import Options, quantize
from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.errors import SourceChanged
from quant_pipeline.resources.gpu import GpuResource
from quant_pipeline.resources.hub import HubResource
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.stages.resolve import start_chain
from quant_pipeline.stages.services import Services
from quant_pipeline.store.artifacts import Store
from tests.tiny_models import build_tiny_model


@pytest.fixture
def source(model, tmp_path):
    return shutil.copytree(model, tmp_path / "source")


@pytest.fixture
def build(source, tmp_path):
    services = Services(Store(str(tmp_path / "store")), HubResource(), GpuResource(), {})
    chain = start_chain(services, services.hub.resolve(str(source)), "fp8", {"device": "cpu"})
    return lambda make: services.build(chain, "calibration", {}, make, resume=True)


def overwrite(file):
    """Returns what it held."""
    content = file.read_bytes()
    file.write_bytes(content[:-1] + b" ")
    return content


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_file_that_is_overwritten_and_restored(source, build, name, fails):
    def mixed(out):
        content = overwrite(source / name)
        (out / "layer-0").write_text("from the other weights")
        (source / name).write_bytes(content)
        if fails:
            raise ValueError("The file was half written.")
        return Outcome()

    with pytest.raises(SourceChanged):
        build(mixed)
    again = build(lambda out: Outcome({"found": [file.name for file in out.iterdir()]}))
    assert (again.reused, again.outcome.facts) == (False, {"found": []})


def test_a_stage_does_not_start_on_another_revision(source, build):
    overwrite(source / "model.safetensors")
    with pytest.raises(SourceChanged):
        build(lambda out: pytest.fail("It started."))


def test_what_is_not_the_model_may_change(source, build):
    def make(out):
        for name in ("README.md", "train.log"):
            (source / name).write_text("new")
        return Outcome()

    assert build(make).outcome.passed


def test_no_layer_is_read_from_a_changed_file(source):
    """A run that is killed never reaches the check at its stage's end."""
    model = StreamedModel(source, "cpu")
    overwrite(source / "model.safetensors")
    with pytest.raises(SourceChanged):
        model.layer(0)


def test_what_was_stored_in_another_dtype_is_not_reused(tmp_path, quick):
    source = build_tiny_model("llama", tmp_path / "source", dtype="float16")
    (source / "config.json").write_text(json.dumps(read_config(source) | {"dtype": None}))

    def published_dtype():
        result = quantize(source, "fp8", Options(**quick, engine=["vllm"]))
        assert result.checkpoints, result.findings
        return read_config(Path(result.checkpoints["compressed-tensors"]))["dtype"]

    with pytest.MonkeyPatch.context() as patch:
        for module in ("checkpoint.files", "models.inventory", "models.skeleton"):
            patch.setattr(f"quant_pipeline.{module}.weights_dtype", lambda _: None)
        assert published_dtype() == "bfloat16"
    assert published_dtype() == "float16"
