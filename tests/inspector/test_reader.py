"""The reader against the libraries' own packers, on random matrices."""

import ast
import json
import tempfile
from pathlib import Path

import pytest
import torch
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import preset_name_to_scheme
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from quant_pipeline.inspector.numbers import reader
from quant_pipeline.inspector.stored import StoredCheckpoint

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.5, -1, -1.5, -2, -3, -4, -6])
shapes = given(rows=st.integers(1, 12), blocks=st.integers(1, 5), seed=st.integers(0, 2**31))
seeded = settings(derandomize=True, max_examples=15, deadline=None, database=None)


def decode(config, **tensors):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
        named = {f"layer.{key}": tensor.contiguous() for key, tensor in tensors.items()}
        save_file(named, folder / "model.safetensors")
        return reader.read_linear(StoredCheckpoint(folder), "layer")


def compressed(preset, packing, **weights):
    group = preset_name_to_scheme(preset, ["Linear"]).model_dump(mode="json")
    group["weights"] |= weights
    return {"quant_method": "compressed-tensors", "format": packing, "config_groups": {"0": group}}


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **more}


@seeded
@shapes
def test_nvfp4(rows, blocks, seed):
    torch.manual_seed(seed)
    codes = E2M1[torch.randint(15, (rows, 16 * blocks))]
    scales = (torch.rand(rows, blocks) * 448).to(torch.float8_e4m3fn)
    packed, four = pack_fp4_to_uint8(codes), torch.tensor(4.0)
    expected = codes * scales.float().repeat_interleave(16, 1) * 4
    for linear in (
        decode(
            compressed("NVFP4", "nvfp4-pack-quantized"),
            weight_packed=packed,
            weight_scale=scales,
            weight_global_scale=1 / four,
            input_global_scale=2 / four,
        ),
        decode(
            modelopt("NVFP4"),
            weight=packed,
            weight_scale=scales,
            weight_scale_2=four,
            input_scale=four / 2,
        ),
    ):
        assert torch.equal(linear.weight, expected) and linear.input_scale == 2


@seeded
@shapes
def test_mx(rows, blocks, seed):
    torch.manual_seed(seed)
    exponents = torch.randint(20, 230, (rows, blocks), dtype=torch.uint8)
    scales = exponents.view(torch.float8_e8m0fnu).float().repeat_interleave(32, 1)
    narrow = E2M1[torch.randint(15, scales.shape)]
    wide = (100 * torch.randn(scales.shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
    packed = pack_fp4_to_uint8(narrow)
    for config, codes, stored in (
        (compressed("MXFP4", "mxfp4-pack-quantized"), narrow, {"weight_packed": packed}),
        (modelopt("W4A8_MXFP4_FP8"), narrow, {"weight": packed}),
        (compressed("MXFP8", "mxfp8-quantized"), wide, {"weight": wide}),
        (modelopt("MXFP8"), wide, {"weight": wide}),
    ):
        decoded = decode(config, weight_scale=exponents, **stored)
        assert torch.equal(decoded.weight, codes.float() * scales)


@pytest.mark.parametrize("group", [32, 128])
@seeded
@shapes
def test_int4(group, rows, blocks, seed):
    from modelopt.torch.export.quant_utils import pack_int4_in_uint8

    torch.manual_seed(seed)
    codes = torch.randint(-8, 8, (2 * rows, group * blocks), dtype=torch.int8)
    zeros = torch.randint(-8, 8, (2 * rows, blocks), dtype=torch.int8)
    scales = (torch.rand(2 * rows, blocks) + 0.1).bfloat16().float()
    expected = codes * scales.repeat_interleave(group, 1)
    stored = {"weight_packed": pack_to_int32(codes, 4), "weight_scale": scales}
    symmetric = decode(compressed("W4A16", "pack-quantized", group_size=group), **stored)
    assert torch.equal(symmetric.weight, expected)

    stored["weight_zero_point"] = pack_to_int32(zeros, 4, packed_dim=0)
    shifted = decode(compressed("W4A16_ASYM", "pack-quantized", group_size=group), **stored)
    assert torch.equal(shifted.weight, expected - (zeros * scales).repeat_interleave(group, 1))

    smoothing = torch.rand(group * blocks)
    smoothed = decode(
        modelopt("W4A16_AWQ", group_size=group),
        weight=pack_int4_in_uint8(expected, scales, group),
        weight_scale=scales,
        pre_quant_scale=smoothing,
    )
    assert torch.equal(smoothed.weight, expected)
    assert torch.equal(smoothed.effective_weight(), expected * smoothing)


@seeded
@shapes
def test_fp8_blocks_may_end_early(rows, blocks, seed):
    torch.manual_seed(seed)
    codes = torch.randn(rows, 7 * blocks).to(torch.float8_e4m3fn)
    scales = torch.rand(-(-rows // 4), -(-7 * blocks // 8))
    config = compressed("FP8_BLOCK", "float-quantized", block_structure=[4, 8])
    expected = codes.float() * torch.kron(scales, torch.ones(4, 8))[:rows, : 7 * blocks]
    assert torch.equal(decode(config, weight=codes, weight_scale=scales).weight, expected)


def test_the_reader_imports_nothing_that_writes():
    checks = Path(reader.__file__).parents[1]
    # `formats.scheme` only describes, and computes no value.
    ours = ("formats.rounding", "formats.hadamard", "formats.weights", "export", "calibration")
    writers = ("modelopt", "compressed_tensors", *(f"quant_pipeline.{name}" for name in ours))
    for file in (Path(reader.__file__), checks / "stored.py", *checks.glob("layouts/*.py")):
        nodes = list(ast.walk(ast.parse(file.read_text())))
        modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        modules += [
            name.name for node in nodes if isinstance(node, ast.Import) for name in node.names
        ]
        assert not [module for module in modules if module.startswith(writers)], file
