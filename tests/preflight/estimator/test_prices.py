from dataclasses import replace

import pytest
import torch

from benchmarks.gpu.models import (
    Calibration,
    RandomModel,
    llama,
    random_tokens,
    spec_for,
    with_experts,
    write_config,
)
from quant_pipeline.preflight.estimator.counting import counting
from quant_pipeline.preflight.estimator.ledger import Ledger
from quant_pipeline.preflight.estimator.machines import GPUS
from quant_pipeline.preflight.estimator.recalling import Recall
from quant_pipeline.preflight.estimator.whole_run import passes_on
from quant_pipeline.runtime.dispatch import Dispatch
from quant_pipeline.runtime.memory import allocate, metered_by
from tests import standin_gpu

H100 = GPUS["h100"]
N = 512


def cost_of(work, dtype=torch.float32):
    ledger = Ledger(H100)
    with counting(ledger, experts=1):
        x = torch.empty(N, N, dtype=dtype, device="meta")
        with ledger.apart() as cost:
            work(x)
    return cost


@pytest.mark.parametrize(
    ("work", "launches", "syncs"),
    [
        (lambda x: x + 1, 1, 0),
        (lambda x: x.T[3], 0, 0),
        (lambda x: x.sum().item(), 1, 1),
        (lambda x: x[0].tolist(), 0, 1),
        (lambda x: x[x[0] > 0], 2, 1),
        (lambda x: torch.ones(3).to(x.device), 0, 1),
        (lambda x: torch.ones(3).to(x.device, non_blocking=True), 0, 0),
    ],
)
def test_launches_and_syncs_are_counted_and_priced(work, launches, syncs):
    cost = cost_of(work)
    assert (cost.launches, cost.syncs) == (launches, syncs)
    assert cost.parts["syncs"] == pytest.approx(syncs * H100.sync_seconds)
    assert cost.parts["python"] >= H100.python_seconds


def test_views_cost_pythons_time():
    assert cost_of(lambda x: [x[i] for i in range(100)]).seconds == pytest.approx(
        100 * H100.python_seconds
    )


@pytest.mark.parametrize(
    ("work", "cubes"),
    [
        (torch.linalg.cholesky_ex, 1 / 3),
        (torch.cholesky_inverse, 2),
        (lambda x: torch.linalg.solve_triangular(x, x[:, : N // 2], upper=True), 1 / 2),
        (lambda x: x.addmm_(x, x), 2),
    ],
)
def test_the_arithmetic_of_linear_algebra(work, cubes):
    assert cost_of(work).operations == pytest.approx(cubes * N**3)


def test_routing_keeps_its_values_on_the_gpu():
    with counting(Ledger(H100), experts=4):
        chosen = torch.arange(10, device="meta") % 4
        assert chosen.sort().values.bincount().tolist() == [3, 3, 2, 2]
        chosen.copy_(torch.empty(10, device="meta"))
        # Choices that depend on weights have no values, so uneven loads are assumed.
        assert chosen.bincount(minlength=3).tolist() == [2, 5, 3]


def test_what_would_spill_to_disk_is_not_really_written(monkeypatch):
    monkeypatch.delattr("os.posix_fallocate")
    ledger = Ledger(H100)
    with metered_by(ledger.memory), counting(ledger, experts=1):
        spilled = allocate((10**6, 10**6), torch.bfloat16, ledger.device).zero_()
        spilled[:1].to(ledger.device)
    assert ledger.memory(spilled.device)[0] == H100.host_memory
    assert ledger.cost.copied_bytes == 2 * 10**6


DENSE = llama(128, 256, 4, 2, 512)


@pytest.mark.parametrize("config", [DENSE, with_experts(DENSE, 8, 2, 32)], ids=["dense", "experts"])
def test_a_layer_makes_as_many_launches_and_syncs_as_on_the_stand_in_gpu(tmp_path, config):
    write_config(config, tmp_path)
    with standin_gpu.machine(), torch.no_grad():
        model = RandomModel(tmp_path, "cuda:0")
        calibration = Calibration(model, "best", random_tokens(model, 4, 64))
        with standin_gpu.recording() as events:
            calibration.run()
    with passes_on(H100, tmp_path, spec_for(model, "best"), 64) as passes:
        counted = passes.calibration(4).layer
    assert counted.launches == pytest.approx(events.launches, rel=0.1), str(events)
    assert counted.syncs == pytest.approx(events.syncs, rel=0.1), str(events)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "fold"), [("best", False), ("gptq", True)])
def test_two_rounds_of_a_loop_stand_for_all(tmp_path, monkeypatch, method, fold):
    """Groups of two experts, in several steps each, cost the same if every one is run."""
    write_config(with_experts(llama(64, 64, 2, 2, 64), 8, 2, 32), tmp_path)
    groups = Dispatch.groups

    def in_small_groups(dispatch, size, *tables):
        dispatch.step_rows = 1024
        return groups(dispatch, min(size, 2), *tables)

    monkeypatch.setattr(Dispatch, "groups", in_small_groups)
    spec = replace(spec_for(RandomModel(tmp_path, "cpu"), method), fold=fold)

    def figures():
        with passes_on(H100, tmp_path, spec, 512) as passes:
            cost = passes.calibration(16).layer
        return cost.operations, cost.launches, cost.copied_bytes, cost.peak_bytes

    sampled = figures()
    monkeypatch.setattr(Recall, "sample", lambda _, rounds, *__: rounds)
    assert sampled == pytest.approx(figures(), rel=0.1)
