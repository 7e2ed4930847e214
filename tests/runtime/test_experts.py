"""Routed experts, which run in groups on the tokens of all batches."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from quant_pipeline.calibration.calibrate import calibrate
from quant_pipeline.calibration.codes import Codes, layer_file
from quant_pipeline.calibration.folding.tracing import Tracer
from quant_pipeline.calibration.job import Job
from quant_pipeline.calibration.one_layer import calibrate_layer
from quant_pipeline.calibration.passes.streams import Streams
from quant_pipeline.models.skeleton import load_config, model_class
from quant_pipeline.runtime import dispatch, memory, streaming
from quant_pipeline.runtime.dispatch import Dispatch
from quant_pipeline.runtime.gradients import earlier_gradients
from quant_pipeline.runtime.layer import LayerHook
from quant_pipeline.runtime.streaming import StreamedModel
from tests import standin_gpu
from tests.calibration.test_calibrate import kl, recipe_for
from tests.tiny_models import build_tiny_model

TOKENS = torch.randint(3, 300, (4, 32), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "architecture",
    ["gpt_oss", "nemotron_h", "muse_spark", "llama4_text", "longcat_flash"],
    ids=["biases, transposed", "no gate", "a norm after", "scaled inputs", "identity experts"],
)
def test_groups_compute_the_outputs_and_gradients_of_the_models_own_loop(
    tmp_path, monkeypatch, architecture
):
    monkeypatch.setattr(memory, "MAX_TOKENS_ON_CPU", 64)
    monkeypatch.setattr(dispatch, "MIN_ROWS", 1)
    # All experts are then one padded group, which takes several steps.
    monkeypatch.setattr(dispatch, "STEP_ON_CPU", 50 * 128)
    monkeypatch.setattr(dispatch, "FREE_PADDING", 1000)
    monkeypatch.setattr("quant_pipeline.runtime.experts.WEIGHTS_IN_HAND", 1000)
    folder = build_tiny_model(architecture, tmp_path, dtype=torch.float32)
    model, seen = StreamedModel(folder, "cpu"), []
    whole = model_class(load_config(folder)).from_pretrained(folder, experts_implementation="eager")
    index = next(one.layer for one in model.inventory.linears.values() if one.expert is not None)
    theirs = whole.get_submodule(model.layer_name(index))
    theirs.register_forward_hook(lambda _, args, output: seen.extend([args[0], output]))
    whole(TOKENS, use_cache=False)
    x, y = seen
    gradient = torch.randn(y.shape, generator=torch.Generator().manual_seed(0))

    layer, states = model.layer(index), model.embed(TOKENS)
    batches = zip(states, x.detach().split(2), strict=True)
    states = replace(states, batches=[replace(batch, hidden=part) for batch, part in batches])
    assert layer.experts
    torch.testing.assert_close(torch.cat([batch.hidden for batch in layer.run(states)]), y)
    earlier = earlier_gradients(layer, states, [*gradient.split(2)], LayerHook())
    expected = torch.autograd.grad(y, x, gradient)[0]
    torch.testing.assert_close(torch.cat(earlier), expected, atol=1e-4, rtol=1e-3)


def test_uneven_routing_brings_every_row_once_with_little_padding(monkeypatch):
    monkeypatch.setattr(dispatch, "STEP_ON_CPU", 0)
    counts = np.array([0, 6000, 0, 1, *range(2, 62), 109])
    order = torch.randperm(counts.sum(), generator=torch.Generator().manual_seed(0))
    chosen = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))[order].view(-1, 2)
    totals, padded, experts = torch.zeros(len(chosen), 1), 0, []
    for group in Dispatch(chosen, counts, 1).groups(len(counts)):
        experts += group.experts
        for rows in group.steps():
            found = rows.of_choices(chosen + 1.0)
            assert found.numel() <= dispatch.MIN_ROWS + len(found)
            assert found.sum((1, 2)).tolist() == [
                (expert + 1) * n for expert, n in zip(group.experts, rows.counts, strict=True)
            ]
            rows.add_to_tokens(totals, found + rows.of_tokens(torch.ones_like(totals)))
            padded += found.numel()
    assert sorted(experts) == [*range(len(counts))]
    assert torch.equal(totals[:, 0], (chosen + 2.0).sum(1))
    assert padded < 1.25 * counts.sum()


def one_layer_of(experts, folder, width=32):
    sizes = {"num_hidden_layers": 1, "moe_intermediate_size": width, "num_experts_per_tok": 4}
    return build_tiny_model("qwen3_moe", folder, num_local_experts=experts, **sizes)


def counted(work):
    """Return the launches and the syncs of some work on the stand-in GPU."""
    with standin_gpu.recording() as events:
        work()
    assert not events.problems
    return np.array([events.launches, events.syncs])


def forward_and_backward(folder):
    model = StreamedModel(folder, "cuda:0")
    layer, states = model.layer(0), model.embed(TOKENS)
    gradients = [batch.hidden for batch in states]
    backward = partial(earlier_gradients, layer, states, gradients, LayerHook())
    return np.stack([counted(partial(layer.run, states)), counted(backward)])


def for_each_batch_of(method, folder):
    """Return what one more batch adds to calibrating a layer."""
    model, found = StreamedModel(folder, "cuda:0"), []
    job, layer = Job.for_spec(model, recipe_for(model, "fp8", method), folder), model.layer(0)
    for tokens in (TOKENS[:2], TOKENS):
        streams = Streams.start(job, tokens)
        wiring = Tracer(model, with_links=False).wiring(layer, streams.probe)
        found.append(counted(partial(calibrate_layer, job, layer, wiring, streams)))
    return found[1] - found[0]


@pytest.mark.parametrize(
    "measure",
    [
        forward_and_backward,
        pytest.param(partial(for_each_batch_of, "gptq"), marks=pytest.mark.slow),
        pytest.param(partial(for_each_batch_of, "best"), marks=pytest.mark.slow),
    ],
    ids=["forward and backward", "gptq", "best"],
)
def test_launches_and_syncs_do_not_grow_with_the_experts(tmp_path, monkeypatch, measure):
    monkeypatch.setattr(memory, "MAX_TOKENS_ON_GPU", 64)
    folders = [one_layer_of(count, tmp_path / f"{count}") for count in (16, 256)]
    with standin_gpu.machine(capability=8.0), torch.no_grad():
        few, many = map(measure, folders)
    assert (few > 0).all() and (many <= 2 * few).all()


@pytest.mark.slow
def test_a_layer_larger_than_the_gpu_is_calibrated_and_scored_as_on_a_cpu(tmp_path):
    folder = one_layer_of(48, tmp_path / "model", width=384)
    model = StreamedModel(folder, "cpu")

    def calibrated_kl(device):
        out = tmp_path / device
        assert calibrate(folder, TOKENS, recipe_for(model, "fp8"), out, device).passed
        return kl(StreamedModel(folder, device), Codes(out, device=device).overlay)

    expected = calibrated_kl("cpu")
    with standin_gpu.machine(memory=model.layer(0).nbytes * 3 // 4) as events:
        assert calibrated_kl("cuda:0") == pytest.approx(expected, rel=0.15)
    assert not events.problems


def test_experts_leave_some_of_the_hosts_memory_free(tmp_path, monkeypatch):
    """Each buffer alone always fits in what is free, so only a limit on their sum stops them."""
    monkeypatch.setattr(streaming, "EXPERT_BUFFER", 1)
    folder = one_layer_of(16, tmp_path)
    expected = StreamedModel(folder, "cpu").layer(0).matrices
    free = sum(matrix.nbytes for matrix in expected.values())
    with (
        standin_gpu.machine(),
        memory.metered_by(lambda device: (free * (device.type == "cpu"), 0)),
    ):
        held = StreamedModel(folder, "cuda:0").layer(0).matrices
        assert 0.5 < sum(m.nbytes for m in held.values() if m.is_pinned()) / free <= 0.6
        torch.testing.assert_close(held, expected, rtol=0, atol=0)


def test_tokens_on_the_host_give_the_same_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "MAX_TOKENS_ON_GPU", 64)
    folder = one_layer_of(16, tmp_path)

    def output():
        model = StreamedModel(folder, "cuda:0")
        return [
            batch.supplied.output for batch in model.layer(0).with_experts_run(model.embed(TOKENS))
        ]

    with standin_gpu.machine() as events:
        on_gpu = output()
        monkeypatch.setattr(memory, "room", lambda device: (device.type == "cpu") << 40)
        on_host = output()
        assert on_host[0].is_cpu and not on_gpu[0].is_cpu
        assert torch.equal(torch.cat(on_host), torch.cat(on_gpu).cpu())
    assert not events.problems


def test_a_resumed_calibration_of_experts_writes_the_same_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "MAX_TOKENS_ON_CPU", 64)
    folder, out = build_tiny_model("qwen3_moe", tmp_path / "model"), tmp_path / "out"
    spec = recipe_for(StreamedModel(folder, "cpu"), "fp8")
    calibrate(folder, TOKENS, spec, out, "cpu")
    undisturbed = layer_file(out, 1).read_bytes()
    layer_file(out, 1).unlink()
    calibrate(folder, TOKENS, spec, out, "cpu")
    assert layer_file(out, 1).read_bytes() == undisturbed
