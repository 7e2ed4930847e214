from dataclasses import replace

import pytest
import scipy.linalg
import torch
from compressed_tensors.quantization import QuantizationStatus, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import forward_quantize

from quant_pipeline.errors import Refusal
from quant_pipeline.formats import FORMATS, parse_format, with_group
from quant_pipeline.formats.hadamard import rotate
from quant_pipeline.formats.rounding import (
    global_scale,
    round_inputs,
    round_to_grid,
    round_to_nearest,
    static_input_scale,
    storable_scales,
)
from quant_pipeline.formats.scheme import E2M1, E4M3, FP8_BLOCKS, INT4, W4A8_MXFP4


def wide_ranging(*shape):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator) * torch.randn(shape, generator=generator).exp()


def test_bits_count_the_scales():
    bits = {"fp8": 8, "nvfp4": 4.5, "int4_awq": 4.125, "mxfp4": 4.25, "mxfp8": 8.25}
    assert {name: FORMATS[name].weights.bits for name in bits} == bits
    assert with_group(FORMATS["int4_awq"], 64).weights.bits == 4.25


def test_names_are_read_as_people_type_them():
    assert [parse_format(text) for text in ("NVFP4", " int4-awq")] == ["nvfp4", "int4_awq"]
    with pytest.raises(Refusal, match=r"'fp4'.*mxfp4"):
        parse_format("fp4")


def test_e4m3_rounds_as_torch_casts():
    x = torch.cat([wide_ranging(9000) * 30, wide_ranging(9000) / 300]).clamp(-448, 448)
    assert torch.equal(round_to_grid(x, E4M3), x.to(torch.float8_e4m3fn).float())


def test_four_bit_grids_tie_to_even_and_saturate():
    x = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 5.1, 99.0, -99.0])
    assert round_to_grid(x, E2M1).tolist() == [0, 1, 1, 2, 2, 4, 4, 6, 6, -6]
    assert round_to_grid(x, INT4).tolist() == [0, 1, 1, 2, 2, 4, 5, 5, 7, -8]


@pytest.mark.parametrize("name", ["fp8", "nvfp4", "mxfp4", "mxfp8"])
def test_activations_round_as_the_loader_rounds_them(name):
    x = wide_ranging(1, 50, 128)
    format = FORMATS[name]
    scale = global_scale(x.abs().max(), format.inputs) if format.has_input_scale else None
    module = torch.nn.Module()
    module.quantization_status = QuantizationStatus.COMPRESSED
    if name == "fp8":
        module.input_scale = scale.view(1)
    if name == "nvfp4":
        module.input_global_scale = 1 / scale.view(1)
    arguments = preset_name_to_scheme(name.upper(), ["Linear"]).input_activations
    expected = forward_quantize(module, x, "input", arguments)
    assert torch.equal(round_inputs(x, format.inputs, scale), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_int4_scales_are_exact_in_either_half_type(dtype):
    scales = storable_scales(torch.logspace(-12, 3, 500), FORMATS["int4_awq"].weights)
    assert scales.min() > 0
    assert torch.equal(scales.to(dtype).float(), scales)


def test_rotation_is_sylvesters_matrix_on_each_block():
    block = torch.tensor(scipy.linalg.hadamard(32)).float() / 32**0.5
    torch.testing.assert_close(rotate(torch.eye(64), 32), torch.block_diag(block, block))


def test_a_block_shares_its_scale_down_as_well_as_across():
    x = torch.ones(4, 4)
    x[0, 0] = 448
    _, scales = round_to_nearest(448 * x, replace(FP8_BLOCKS, block=(2, 2)))
    assert scales.tolist() == [[448, 1], [1, 1]]


def test_w4a8_scales_a_whole_input_by_its_own_largest_value():
    x = wide_ranging(50, 128)
    scale = x.abs().max() / 448
    expected = (x / scale).to(torch.float8_e4m3fn).float() * scale
    assert torch.equal(round_inputs(x, W4A8_MXFP4.inputs, torch.tensor(64.0)), expected)


@pytest.mark.parametrize(("outlier", "growth"), [(10, 16), (3000, 1)])
def test_nvfp4s_headroom_stops_clipping_and_costs_no_accuracy(outlier, growth):
    """Beside a massive activation, more headroom would round ordinary tokens to zero."""
    inputs = FORMATS["nvfp4"].inputs
    x = 0.2 * torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
    x[0, 0] = outlier

    def error(x, scale):
        return ((round_inputs(x, inputs, scale) - x).norm(dim=1) / x.norm(dim=1)).mean().item()

    scale = static_input_scale(x.max(), inputs)
    assert error(x, scale) == pytest.approx(error(x, global_scale(1.5 * x.max(), inputs)), rel=0.01)
    assert round_inputs(growth * x, inputs, scale).max() == pytest.approx(
        growth * outlier, rel=0.07
    )
