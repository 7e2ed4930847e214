"""Whatever calibration can produce, either layout's packer stores exactly."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from quant_pipeline.calibration.methods import RTN
from quant_pipeline.calibration.solvers.fitting import fit
from quant_pipeline.calibration.stacks import stacked
from quant_pipeline.export import compressed, modelopt
from quant_pipeline.formats import FORMATS
from tests.inspector import test_reader

NAME = "layer"


def config(layout, format):
    if layout is compressed:
        return test_reader.compressed(format.preset, compressed.PACKINGS[format.weights.kind])
    algorithm = {"int4_awq": "W4A16_AWQ", "fp8_dynamic": "FP8_PER_CHANNEL_PER_TOKEN"}.get(
        format.name, format.modelopt.upper()
    )
    return test_reader.modelopt(algorithm)


@pytest.mark.parametrize("layout", [compressed, modelopt], ids=["compressed-tensors", "modelopt"])
@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
@settings(derandomize=True, max_examples=15, deadline=None, database=None)
@given(
    pairs=st.integers(1, 5),
    blocks=st.integers(1, 3),
    exponent=st.integers(-20, 10),
    zeros=st.sampled_from([0, 0.5, 1]),
    seed=st.integers(0, 2**31),
)
def test_the_reader_gets_back_every_weight(layout, format, pairs, blocks, exponent, zeros, seed):
    torch.manual_seed(seed)
    rows, columns = 2 * pairs * (format.weights.block[0] or 1), 128 * blocks
    # Rows of very different sizes, some of them empty.
    sizes = (3 * torch.randn(rows, 1)).exp() * (torch.rand(rows, 1) >= zeros) * 2.0**exponent
    linear = SimpleNamespace(name=NAME, fused=NAME, rows=rows)
    matrix = sizes * torch.randn(1, rows, columns)
    weight = fit([[linear]], matrix, None, torch.tensor(3.0), format, RTN)[NAME]
    contents = SimpleNamespace(
        inventory=SimpleNamespace(dtype=torch.bfloat16),
        spec=SimpleNamespace(rotate=None),
        formats={NAME: format},
        schemes={format},
        needs_bfloat16=False,
        engines=[],
    )

    stacks = layout.stack_tensors(contents, stacked([weight.packed()], torch.device("cpu")))
    tensors = layout.linear_tensors(contents, NAME, weight, [weight])
    tensors |= {key: stack[0] for key, stack in stacks.items()}
    decoded = test_reader.decode(config(layout, format), **tensors)

    assert torch.equal(decoded.weight, weight.dequantize())
    if format.has_input_scale:
        assert decoded.input_scale == weight.input_scale
