import pytest
import torch
from compressed_tensors.quantization.quant_args import FP4_E2M1_DATA

from quant_pipeline.serving.embedded.fp4_table import look_up_fp4_roundings


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_table_gives_the_librarys_own_bits(monkeypatch, dtype):
    cast = FP4_E2M1_DATA.cast_to_fp4
    monkeypatch.setattr(FP4_E2M1_DATA, "cast_to_fp4", staticmethod(cast))
    look_up_fp4_roundings()
    ties = torch.arange(-28, 29) / 4
    beside = [ties.nextafter(ties + step) for step in (-1, 1)]
    others = 3 * torch.randn(9999, generator=torch.Generator().manual_seed(0))
    x = torch.cat([ties, *beside, others]).to(dtype)
    expected, got = (one(x.clone()) for one in (cast, FP4_E2M1_DATA.cast_to_fp4))
    assert FP4_E2M1_DATA.cast_to_fp4 is not cast
    assert torch.equal(got.view(torch.uint8), expected.view(torch.uint8))
