from dataclasses import replace

import pytest
import torch

from quant_pipeline.calibration.methods import GPTQ, RTN
from quant_pipeline.calibration.passes.observer import token_weights
from quant_pipeline.calibration.solvers.gptq import (
    accumulate_hessian,
    damped,
    factorize,
    gptq,
    symmetric_,
)
from quant_pipeline.formats import FORMATS, with_group
from quant_pipeline.formats.rounding import round_to_grid, round_to_nearest, scale_blocks_

DESCENT = replace(GPTQ, descent_sweeps=2)
each_format = pytest.mark.parametrize(
    "format", [with_group(format, 32) for format in FORMATS.values()], ids=FORMATS
)


def problem(batch=1, rows=128, columns=256):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(batch, 800, columns, generator=generator)
    x = x @ torch.randn(batch, columns, columns, generator=generator)
    return torch.randn(batch, rows, columns, generator=generator), damped(x.mT @ x, 0.01)


def solve(weight, hessian, format, method):
    if method is RTN:
        return round_to_nearest(weight, format.weights)
    return gptq(weight, factorize(hessian, method), format.weights, method)


def loss(weight, hessian, format, method):
    codes, scales = solve(weight, hessian, format, method)
    error = weight - scale_blocks_(codes.contiguous(), scales)
    return (error @ hessian * error).sum().item()


@each_format
def test_each_step_lowers_the_loss(format):
    nearest, compensated, refined = (loss(*problem(), format, one) for one in (RTN, GPTQ, DESCENT))
    assert refined < compensated < 0.8 * nearest


def test_matches_gptq_as_published():
    weight, hessian = problem()
    format = FORMATS["fp8"]
    order = hessian[0].diagonal().argsort(descending=True)
    remaining = weight[0][:, order].double()
    factor = torch.linalg.cholesky(hessian[0][order][:, order].double().inverse(), upper=True)
    for j in range(remaining.shape[1]):
        error = remaining[:, j] - round_to_grid(remaining[:, j].float(), format.weights.element)
        remaining[:, j:] -= torch.outer(error / factor[j, j], factor[j, j:])
    codes, _ = solve(weight, hessian, format, GPTQ)
    assert (codes[0][:, order] - remaining).abs().lt(1e-5).float().mean() > 0.97


def test_a_batch_is_solved_as_its_members_would_be():
    weight, hessian = problem(batch=3)
    together, _ = solve(weight, hessian, FORMATS["nvfp4"], DESCENT)
    alone, _ = solve(weight[2:], hessian[2:], FORMATS["nvfp4"], DESCENT)
    assert (together[2] == alone[0]).float().mean() > 0.97


@each_format
def test_zero_weights_and_dead_inputs_give_usable_scales(format):
    codes, scales = solve(
        torch.zeros(1, 8, 64), damped(torch.zeros(1, 64, 64), 0.1), format, DESCENT
    )
    assert not codes.any()
    assert scales is None or (scales.isfinite() & (scales > 0)).all()


def test_the_solver_never_reads_a_value_back_from_its_device():
    # Meta tensors have no values, so anything that would make a GPU wait raises here.
    weight, hessian = (part.to("meta") for part in problem(columns=16))
    codes, _ = solve(weight, hessian, FORMATS["nvfp4"], DESCENT)
    assert codes.is_meta
    assert codes.shape == weight.shape


@each_format
def test_the_compiled_loop_agrees_with_the_torch_one(format, monkeypatch):
    compiled, _ = solve(*problem(batch=2), format, GPTQ)
    monkeypatch.setattr("quant_pipeline.calibration.solvers.cpu_loop.HAS_NUMBA", False)
    assert solve(*problem(batch=2), format, GPTQ)[0].equal(compiled)


def test_panels_add_up_to_the_whole_hessian():
    x = torch.randn(300, 500, generator=torch.Generator().manual_seed(0))
    upper = torch.zeros(500, 500)
    for part in x.chunk(2):
        accumulate_hessian(upper, part)
    torch.testing.assert_close(symmetric_(upper), x.T @ x, atol=1e-3, rtol=1e-4)


def test_a_huge_token_is_turned_down_and_the_first_is_turned_up():
    x = torch.ones(1, 64, 8)
    x[0, 5] *= 1000
    weights = token_weights(x, feeds_attention=True)[:, 0]
    assert weights[[0, 1, 5]].tolist() == pytest.approx([4, 1, 0.004])
