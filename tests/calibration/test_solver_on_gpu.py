"""The solvers as a GPU runs them: in panels, lazy batches and kernels, on the stand-in GPU."""

from dataclasses import replace

import pytest
import torch

from quant_pipeline.calibration.methods import BEST, GPTQ, MAX
from quant_pipeline.calibration.solvers.cholesky import factor_in_panels, inverse, invert_in_panels
from quant_pipeline.calibration.solvers.fitting import fit
from quant_pipeline.errors import Unavailable
from quant_pipeline.formats import FORMATS, with_group
from quant_pipeline.formats.rounding import round_inputs
from quant_pipeline.formats.scheme import NVFP4
from quant_pipeline.models.inventory import Linear
from quant_pipeline.preflight.estimator.counting import counting
from quant_pipeline.preflight.estimator.ledger import Ledger
from quant_pipeline.preflight.estimator.machines import GPUS
from quant_pipeline.preflight.estimator.whole_run import passes_on
from tests import standin_gpu
from tests.calibration.test_gptq import problem
from tests.preflight.estimator.test_estimator import recipe_for
from tests.preflight.rehearsal.helpers import LLAMA_8B, config_only

GPU = "cuda:0"


def fitted(weight, hessian, method, format=FORMATS["nvfp4a16"]):
    """Fit a stack of experts, and return each one's quantized weight."""
    linear = Linear("", "", 0, *weight.shape[1:], "", "", 0, "", None)
    groups = [[replace(linear, name=f"expert {index}")] for index in range(len(weight))]
    return [*fit(groups, weight, hessian, None, format, method).values()]


def values(weights):
    return torch.stack([weight.dequantize() for weight in weights])


def test_panels_give_the_factor_and_the_inverse():
    hessians = problem(batch=2, columns=100)[1]
    (factor, failed), exact = factor_in_panels(hessians, 32), hessians.double()
    assert factor.equal(factor.triu()) and not failed.any()
    assert (factor @ factor.mT - exact).norm() < 1e-6 * exact.norm()
    found = invert_in_panels(hessians, 32)[0]
    assert (found - exact.inverse()).norm() < 1e-4 * found.norm()


@pytest.mark.parametrize("invert", [inverse, lambda hessians: invert_in_panels(hessians, 4)])
def test_a_failure_in_any_panel_is_reported_and_spares_the_rest_of_the_stack(invert):
    hessians = 2 * torch.eye(10).repeat(4, 1, 1)
    hessians[0, 0, 0], hessians[1, 9, 9], hessians[2, 5, 5] = 0, -1, torch.nan
    found, failed = invert(hessians)
    assert failed.tolist() == [True, True, True, False]
    torch.testing.assert_close(found, torch.eye(10) * torch.tensor([1, 1, 1, 0.5])[:, None, None])


@pytest.mark.parametrize("method", [GPTQ, MAX], ids=["gptq", "max"])
def test_only_the_hessian_that_fails_gets_more_damping(method, caplog):
    weight, hessian = problem(batch=2, rows=8, columns=32)
    before = values(fitted(weight, hessian, method))
    hessian[1] = 1.05 - 0.05 * torch.eye(32)
    after = values(fitted(weight, hessian, method))
    assert after[0].equal(before[0]) and after[1].isfinite().all()
    assert "The Hessian of expert 1 could not be factored" in caplog.text


@pytest.mark.parametrize("method", [BEST, MAX], ids=["best", "max"])
def test_launches_and_syncs_do_not_grow_with_the_stack(method):
    counts = []
    with standin_gpu.machine():
        for experts in (2, 2, 16):  # The first fit also builds the empty kernel.
            stacks = [part.to(GPU) for part in problem(experts, rows=8, columns=32)]
            with standin_gpu.recording() as events:
                fitted(*stacks, method)
            assert not events.problems
            counts.append((events.launches, events.syncs))
    assert counts[1] == counts[2]


@pytest.mark.parametrize(
    ("format", "method"),
    [("nvfp4", MAX), ("int4_awq", MAX), ("mxfp4", BEST)],
    ids=["nvfp4", "int4", "mxfp4"],
)
def test_lazy_batches_on_a_gpu_give_the_error_that_a_cpu_does(format, method):
    weight, hessian = problem(batch=2, rows=32, columns=288)
    format = with_group(FORMATS[format], 32)
    with standin_gpu.machine():
        on_gpu = fitted(weight.to(GPU), hessian.to(GPU), method, format)
    errors = [weight - values(one) for one in (on_gpu, fitted(weight, hessian, method, format))]
    gpu_loss, cpu_loss = ((error @ hessian * error).sum().item() for error in errors)
    assert gpu_loss == pytest.approx(cpu_loss, rel=0.005)


def test_rounding_activations_is_one_kernel():
    x, scale = problem(rows=8, columns=32)[0].bfloat16(), torch.tensor(0.25)
    with standin_gpu.machine():
        on_gpu = x.to(GPU)
        with standin_gpu.recording() as events:
            rounded = round_inputs(on_gpu, NVFP4, scale)
        assert rounded.cpu().equal(round_inputs(x, NVFP4, scale))
    assert events["launches of fake_quantize_kernel"].total() == 1 and not events.syncs


def test_without_a_compiler_fitting_is_refused_and_rounding_says_that_it_is_slow(
    monkeypatch, caplog
):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    weight, hessian = problem(rows=8, columns=32)
    with standin_gpu.machine():
        assert round_inputs(weight.to(GPU), NVFP4).cpu().equal(round_inputs(weight, NVFP4))
        assert "rounding will be slow" in caplog.text
        with pytest.raises(Unavailable, match=r"Failed to find C compiler.*python3-dev"):
            fitted(weight.to(GPU), hessian.to(GPU), GPTQ)


def test_the_estimator_charges_a_kernel_for_all_of_its_traffic():
    with counting(ledger := Ledger(GPUS["h100"]), 1):
        round_inputs(x := torch.empty(1 << 16, 4096, device="meta"), NVFP4, torch.tensor(1.0))
    assert ledger.cost.seconds == pytest.approx(2 * x.nbytes / GPUS["h100"].elementwise, rel=0.2)


@pytest.mark.slow
def test_max_is_projected_to_take_less_than_twice_as_long_as_best(tmp_path):
    def seconds(method):
        spec = recipe_for(config_only(tmp_path, LLAMA_8B), method=method)
        with passes_on(GPUS["h100"], tmp_path, spec, 2048) as passes:
            return passes.calibration(256).whole.seconds

    assert seconds("max") < 2 * seconds("best")
