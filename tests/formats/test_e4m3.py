import torch

from quant_pipeline.formats import e4m3
from quant_pipeline.formats.rounding import storable_scales
from quant_pipeline.formats.scheme import INT4_FOR_FP8

EVERY = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
NUMBERS = EVERY.view(torch.uint8)[~EVERY.isnan()].view(torch.float8_e4m3fn)


def test_every_number_is_cast_as_torch_casts_it():
    assert torch.equal(e4m3.decode(NUMBERS).view(torch.int32), NUMBERS.float().view(torch.int32))
    assert torch.equal(e4m3.encode(NUMBERS.float()).view(torch.uint8), NUMBERS.view(torch.uint8))


def test_both_nans_are_found_and_nothing_else():
    assert [e4m3.has_nan(code) for code in EVERY] == EVERY.isnan().tolist()


def test_w4a8_scales_survive_the_kernels_conversion():
    """The steps are those of vLLM's `convert_bf16_scales_to_fp8`."""
    wanted = (2 * torch.randn(500, 16, generator=torch.Generator().manual_seed(0)) - 5).exp()

    def converted(scales):
        row = scales.amax(-1, keepdim=True) / 448
        codes = (scales / row).to(torch.float8_e4m3fn)
        return (codes.float() / 8).to(torch.float8_e4m3fn).float() * (row * 8)

    scales = storable_scales(wanted, INT4_FOR_FP8)
    assert torch.equal(converted(scales.bfloat16().float()), scales)
    assert (scales / wanted - 1).abs().median() < 0.04
    assert not torch.equal(converted(plain := wanted.bfloat16().float()), plain)
