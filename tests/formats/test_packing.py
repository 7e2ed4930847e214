import pytest
import torch

from quant_pipeline.formats import FORMATS, e4m3
from quant_pipeline.formats.rounding import round_to_nearest
from quant_pipeline.formats.weights import QuantizedWeight


def rounded(format, *stack):
    torch.manual_seed(0)
    codes, scales = round_to_nearest(torch.randn(*stack, 128, 256), format.weights)
    scale = torch.rand(stack) if format.weights.global_scale else None
    return QuantizedWeight(format, e4m3.encode(codes), scales, scale, None)


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("stack", [(), (3,)])
def test_packed_codes_take_the_formats_bits_and_keep_every_value(format, stack):
    weight = rounded(format, *stack)
    packed = weight.packed()
    size = sum(part.nbytes for part in (packed.codes, packed.block_scales) if part is not None)
    assert 8 * size / weight.codes.numel() == pytest.approx(format.weights.bits, rel=0.01)
    assert packed.shape == weight.shape == (*stack, 128, 256)
    for other in (packed, packed.packed(), packed.unpacked()):
        assert torch.equal(other.dequantize(), weight.dequantize())


@pytest.mark.parametrize("format", ["nvfp4", "int4_awq", "mxfp4"])
@pytest.mark.parametrize("value", [0.3, 481.0, torch.nan])
def test_a_scale_that_packing_would_change_stays_as_it_is(format, value):
    weight = rounded(FORMATS[format])
    weight.block_scales[1, 1] = value
    assert weight.packed().block_scales is weight.block_scales


@pytest.mark.parametrize("format", ["nvfp4", "int4_awq"])
@pytest.mark.parametrize("value", [2.5, 16.0, torch.nan])
def test_a_code_off_the_grid_stays_as_it_is(format, value):
    weight = rounded(FORMATS[format])
    weight.codes[1, 1] = value
    assert weight.packed().codes is weight.codes
