import json

import pytest
import torch
from safetensors.torch import save, save_file
from upath import UPath

from quant_pipeline.checkpoint.files import (
    read_config,
    read_header,
    read_headers,
    read_tensor,
)
from quant_pipeline.checkpoint.weight_files import INDEX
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
        (lambda data: data.replace(b"[3,4]", b"[4,4]"), "inconsistent: a tensor"),
        (lambda data: data.replace(b"dtype", b"dtypo"), "damaged safetensors header"),
    ],
)
def test_damage_is_named(file, damage, message):
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(Refusal, match=message):
        read_headers(file.parent)


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize(
    "shape", ["1e999", "-1", "9999999999," * 300_000 + "1", "1," * 300_000 + "1"], ids=len
)
def test_an_absurd_shape_is_refused(tmp_path, shape, remote):
    header = f'{{"a": {{"dtype": "U8", "shape": [{shape}], "data_offsets": [0, 1]}}}}'.encode()
    file = (UPath(f"memory://{tmp_path}") if remote else tmp_path) / "model.safetensors"
    file.write_bytes(len(header).to_bytes(8, "little") + header + b"1")
    with pytest.raises(Refusal, match=r"damaged|inconsistent"):
        read_header(file)


@pytest.mark.parametrize("remote", [False, True])
def test_offsets_are_the_headers_own_whatever_the_dtype(tmp_path, remote):
    dtypes = (torch.bool, torch.float4_e2m1fn_x2, torch.float8_e8m0fnu, torch.complex64)
    raw = torch.ones(2, 8, dtype=torch.uint8)
    content = save(TENSORS | {str(dtype): raw.clone().view(dtype) for dtype in dtypes})
    file = (UPath(f"memory://{tmp_path}") if remote else tmp_path) / "model.safetensors"
    file.write_bytes(content)
    data = 8 + int.from_bytes(content[:8], "little")
    found = {name: [info.start - data, info.end - data] for name, info in read_header(file).items()}
    assert found == {name: e["data_offsets"] for name, e in json.loads(content[8:data]).items()}


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        ({"matrix": "../model.safetensors"}, "own folder"),
        ({"matrix": "/elsewhere/model.safetensors"}, "own folder"),
        ({"matrix": "weights.bin"}, "must be a safetensors file"),
        ({"matrix": "second.safetensors"}, "is missing"),
        ({"other": "first.safetensors"}, "other, which no shard holds"),
    ],
)
def test_a_bad_index_is_refused(file, weight_map, message):
    file.rename(file.with_name("first.safetensors"))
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
