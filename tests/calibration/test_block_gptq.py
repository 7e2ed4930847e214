import pytest
import torch

from quant_pipeline.calibration.solvers.block_gptq import block_gptq, factorize_blocks, suits_blocks
from quant_pipeline.calibration.solvers.gptq import damped
from quant_pipeline.formats import FORMATS, with_group
from quant_pipeline.formats.rounding import round_to_grid, scale_blocks_, storable_scales
from tests.calibration.test_gptq import DESCENT, loss, problem

each_format = pytest.mark.parametrize(
    "format",
    [with_group(FORMATS[name], 32) for name in ("nvfp4", "int4_awq")],
    ids=lambda f: f.name,
)


def solve(weight, hessian, format):
    return block_gptq(weight, factorize_blocks(hessian, format.weights), format.weights)


@each_format
def test_it_beats_scales_that_are_fixed_first_with_codes_that_can_be_stored(format):
    weight, hessian = problem(batch=2)
    codes, scales = solve(weight, hessian, format)
    assert codes.equal(round_to_grid(codes, format.weights.element))
    assert scales.equal(storable_scales(scales, format.weights))
    error = weight - scale_blocks_(codes.contiguous(), scales)
    assert (error @ hessian * error).sum() < 0.95 * loss(weight, hessian, format, DESCENT)


@each_format
def test_the_compiled_search_agrees_with_the_torch_one(format, monkeypatch):
    weight, hessian = problem(batch=2)
    weight = weight[:, :100]  # The last tile of rows is partial.
    compiled = solve(weight, hessian, format)
    monkeypatch.setattr("quant_pipeline.calibration.solvers.cpu_loop.HAS_NUMBA", False)
    for ours, expected in zip(compiled, solve(weight, hessian, format), strict=True):
        assert (ours == expected).float().mean() > 0.99


def test_each_expert_of_a_batch_has_its_own_order():
    weight, hessian = problem(batch=3)
    together = solve(weight, hessian, FORMATS["nvfp4"])
    alone = solve(weight[2:], hessian[2:], FORMATS["nvfp4"])
    for ours, own in zip(together, alone, strict=True):
        assert (ours[2] == own[0]).float().mean() > 0.97


@each_format
def test_zero_weights_and_dead_inputs_give_usable_scales(format):
    codes, scales = solve(torch.zeros(1, 8, 64), damped(torch.zeros(1, 64, 64), 0.1), format)
    assert not codes.any() and (scales.isfinite() & (scales > 0)).all()


def test_a_hessian_without_a_factor_is_reported():
    hessians = torch.stack([torch.eye(32), torch.zeros(32, 32)])
    failed = factorize_blocks(hessians, FORMATS["nvfp4"].weights).failed
    assert failed.bool().tolist() == [False, True]


def test_no_value_is_read_back_from_the_device():
    weight, hessian = (part.to("meta") for part in problem(columns=32))
    codes, scales = solve(weight, hessian, FORMATS["nvfp4"])
    assert (codes.shape, scales.shape) == ((1, 128, 32), (1, 128, 2))


def test_it_serves_only_four_bits_with_fine_scales_of_their_own():
    served = {name for name, format in FORMATS.items() if suits_blocks(format.weights)}
    assert served == {"nvfp4", "nvfp4a16", "int4_awq"}
