import json

import pytest
import torch
from safetensors.torch import save_file

from quant_pipeline.checkpoint.files import INDEX, read_config, read_headers, read_tensor
from quant_pipeline.errors import Refusal

TENSORS = {
    "matrix": torch.arange(12.0).view(3, 4).bfloat16(),
    "scalar": torch.tensor(2.5),
    "empty": torch.zeros(0, 3),
}


@pytest.fixture
def file(tmp_path):
    save_file(TENSORS, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_reads_what_safetensors_wrote(file):
    for name, info in read_headers(file.parent).items():
        torch.testing.assert_close(read_tensor(info), TENSORS[name], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-2], "truncated: it ends before"),
        (lambda data: data[:20], "truncated: it ends inside its header"),
        (lambda data: b"<!doctype html><title>Sign in</title>", "not a safetensors file"),
        (lambda data: data.replace(b"[3,4]", b"[4,4]"), "inconsistent: matrix"),
        (lambda data: data.replace(b"dtype", b"dtypo"), "damaged safetensors header"),
    ],
)
def test_damage_is_named(file, damage, message):
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(Refusal, match=message):
        read_headers(file.parent)


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        ({"matrix": "../model.safetensors"}, "own folder"),
        ({"matrix": "/elsewhere/model.safetensors"}, "own folder"),
        ({"matrix": "weights.bin"}, "must be a safetensors file"),
        ({"matrix": "second.safetensors"}, "is missing"),
        ({"other": "model.safetensors"}, "other, which no shard holds"),
    ],
)
def test_a_bad_index_is_refused(file, weight_map, message):
    (file.parent / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(Refusal, match=message):
        read_headers(file.parent)


def test_pickled_weights_are_never_read(tmp_path):
    torch.save(TENSORS, tmp_path / "pytorch_model.bin")
    with pytest.raises(Refusal, match="no safetensors weights"):
        read_headers(tmp_path)


def test_a_git_lfs_pointer_is_named(tmp_path):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(Refusal, match="git lfs pull"):
        read_headers(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_transformers_cannot_read_is_refused(tmp_path, encoding):
    (tmp_path / "config.json").write_text("{}", encoding)
    with pytest.raises(Refusal, match="plain UTF-8"):
        read_config(tmp_path)
