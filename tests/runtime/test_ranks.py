"""Several ranks, as real processes that talk over gloo."""

import json
import os
import socket
import sys
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch

from quant_pipeline.calibration.calibrate import calibrate
from quant_pipeline.calibration.codes import Codes, layer_file
from quant_pipeline.checkpoint.files import read_header
from quant_pipeline.devices.attempts import retry_smaller
from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.process import fork_server, fork_server_main
from quant_pipeline.runtime.rank_processes import run_on_ranks
from quant_pipeline.runtime.ranks import Ranks
from quant_pipeline.runtime.streaming import StreamedModel
from tests.assets.helpers import invoke
from tests.calibration.test_calibrate import TOKENS, contents, kl, recipe_for
from tests.forked import forked
from tests.preflight.rehearsal.helpers import text_file
from tests.runtime import rank_work
from tests.tiny_models import build_tiny_model


class WarmServer(fork_server.ForkServer):
    """A fork server that is itself a fork of this process, so that its ranks import nothing."""

    def __init__(self):
        self.requests, self.own_end = socket.socketpair()
        self.process = SimpleNamespace(poll=lambda: None)

    def serve(self):
        os.setsid()  # It kills its process group when it ends.
        self.requests.close()
        sys.stdin = self.own_end
        fork_server_main.main()


@pytest.fixture(scope="module")
def warm_server(tmp_path_factory):
    folder, server = tmp_path_factory.mktemp("server"), WarmServer()
    # Load the compiled solver once, rather than in every rank.
    model = StreamedModel(build_tiny_model("llama", folder / "model"), "cpu")
    calibrate(model.folder, TOKENS[:1], recipe_for(model, "fp8", "gptq"), folder / "codes", "cpu")
    with server.requests, server.own_end, forked(server.serve, folder / "log") as process:
        yield server, psutil.Process(process.pid)


@pytest.fixture
def spawner(warm_server, monkeypatch):
    server, process = warm_server
    monkeypatch.setattr(fork_server, "_server", server)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    return process


def on_ranks(work, count=2):
    return run_on_ranks(work, ["cpu"] * count, trust_remote_code=False)


@pytest.mark.parametrize(("size", "unit"), [(0, 1), (1, 1), (10, 1), (576, 128), (1280, 128)])
@pytest.mark.parametrize("count", [1, 3, 8])
def test_shares_cover_everything_once_and_the_first_is_never_empty(size, unit, count):
    shares = [range(size)[Ranks(index, count).share(size, unit)] for index in range(count)]
    assert [one for share in shares for one in share] == [*range(size)]
    assert all(share.start % unit == 0 for share in shares if share) and bool(shares[0]) == bool(
        size
    )


def test_ranks_exchange_tensors_of_any_shape_and_dtype(spawner):
    everyones, total = on_ranks(rank_work.exchange, 3)
    assert [one["codes"].float().tolist() for one in everyones] == [[], [[1] * 3], [[2] * 3] * 2]
    assert {one["one"].item() for one in everyones} == {1.5} and total.item() == 6


def test_one_ranks_refusal_ends_them_all(spawner):
    with pytest.raises(Refusal, match="It can't"):
        on_ranks(rank_work.refuse_on_the_last)
    assert spawner.children() == []


def test_all_ranks_take_smaller_batches_when_one_runs_out_of_memory(spawner):
    assert retry_smaller(lambda: on_ranks(rank_work.run_out_of_memory)) == [2, 2]


@pytest.mark.parametrize(
    ("architecture", "count", "samples", "options"),
    [
        ("llama", 2, 24, {"format": "mxfp8", "head": "fp8", "kv_cache": True}),
        ("qwen3_moe", 3, 24, {"format": "int4_awq"}),
        ("llama", 3, 2, {"format": "fp8_block", "method": "gptq"}),
        ("mixtral", 2, 2, {"format": "fp8_dynamic", "method": "rtn", "data_free": True}),
    ],
    ids=["head and cache", "experts", "an idle rank", "no text"],
)
def test_ranks_calibrate_as_well_as_one(spawner, tmp_path, architecture, count, samples, options):
    model = StreamedModel(build_tiny_model(architecture, tmp_path / "model"), "cpu")
    spec = recipe_for(model, **options)
    work = partial(calibrate, model.folder, TOKENS[:samples], spec, held_out=TOKENS[-2:])
    alone, shared = (
        work(tmp_path / "alone", "cpu"),
        on_ranks(partial(work, tmp_path / "shared"), count),
    )
    assert shared.passed
    assert sum(shared.facts["tokens"].values()) == sum(alone.facts["tokens"].values())
    kls = [kl(model, Codes(tmp_path / name).overlay) for name in ("alone", "shared")]
    assert kls[1] == pytest.approx(kls[0], rel=0.15)
    one, several = (Codes(tmp_path / name).baselines() for name in ("alone", "shared"))
    assert one.keys() == several.keys() and bool(one) != spec.data_free
    for name in one.keys() - {"choices"}:
        assert (several[name] - one[name]).float().norm() < 0.1 * one[name].float().norm()


def test_each_rank_reads_only_its_experts_and_all_compute_what_one_does(spawner, tmp_path):
    sizes = {"num_hidden_layers": 1, "num_local_experts": 8, "moe_intermediate_size": 32}
    folder = build_tiny_model("qwen3_moe", tmp_path, dtype="float32", **sizes)
    # The last rank has experts, but no sequence.
    work = partial(rank_work.through_a_layer, folder, TOKENS[:2])
    (alone, _), (shared, read) = work("cpu"), on_ranks(work, 3)
    assert read == [{0, 1, 2}, {3, 4, 5}, {6, 7}]
    torch.testing.assert_close(shared, alone, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"method": "gptq", "wider": "fp8", "fold": True}, {"method": "max"}],
    ids=["two candidates and folds", "gradients"],
)
def test_rank_0_writes_every_experts_codes_even_if_a_rank_has_none(spawner, tmp_path, options):
    sizes = {"num_hidden_layers": 1, "num_local_experts": 2, "num_experts_per_tok": 2}
    model = StreamedModel(build_tiny_model("qwen3_moe", tmp_path / "model", **sizes), "cpu")
    work = partial(calibrate, model.folder, TOKENS[:6], recipe_for(model, **options))
    alone = work(tmp_path / "alone", "cpu")
    shared = on_ranks(partial(work, tmp_path / "shared"), 3)
    assert shared.passed and shared.facts["tokens"] == alone.facts["tokens"]
    folders = [tmp_path / name for name in ("alone", "shared")]
    names = [read_header(layer_file(folder, 0)).keys() for folder in folders]
    kls = [kl(model, Codes(folder).overlay) for folder in folders]
    assert names[0] == names[1] and kls[1] == pytest.approx(kls[0], rel=0.15)


def test_a_dead_rank_ends_the_run_and_the_next_one_resumes(spawner, tmp_path):
    model = StreamedModel(build_tiny_model("llama", tmp_path / "model"), "cpu")
    inputs = (model.folder, TOKENS, recipe_for(model))
    with pytest.raises(Unavailable, match="rank 1, on cpu, has died"):
        on_ranks(partial(rank_work.die_in_the_second_layer, *inputs, tmp_path / "resumed"))
    assert spawner.children() == []
    (first,) = tmp_path.glob("resumed/layer-*")
    written = first.stat().st_mtime_ns
    for name in ("resumed", "undisturbed"):
        on_ranks(partial(calibrate, *inputs, tmp_path / name))
    assert first.stat().st_mtime_ns == written
    assert contents(tmp_path / "resumed") == contents(tmp_path / "undisturbed")


@pytest.mark.slow
def test_a_whole_run_with_a_budget_on_two_ranks(tmp_path):
    """These ranks come from the real fork server."""
    folder = build_tiny_model("llama", tmp_path / "model")
    options = ["--calibration", text_file(tmp_path), "--samples", 12, "--length", 48, "--bits", 6]
    alone, shared = (
        json.loads(
            invoke(
                "run", folder, *options, "--device", one, "--store", tmp_path / one, "--json"
            ).stdout
        )
        for one in ("cpu", "cpu,cpu")
    )
    assert shared["status"] == "published" and 5.5 < shared["bits"] <= 6
    assert shared["cpu_seconds"]["calibrated_model"] > alone["cpu_seconds"]["calibrated_model"] / 2
    assert shared["kl"] == pytest.approx(alone["kl"], rel=0.25)
