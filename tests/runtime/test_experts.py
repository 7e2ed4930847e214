"""Routed experts, which run in groups on the tokens of all batches."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from quant_pipeline.calibration.calibrate import calibrate
from quant_pipeline.models.skeleton import load_config, model_class
from quant_pipeline.runtime import dispatch, memory
from quant_pipeline.runtime.dispatch import Dispatch
from quant_pipeline.runtime.gradients import earlier_gradients
from quant_pipeline.runtime.layer import LayerHook
from quant_pipeline.runtime.streaming import StreamedModel
from tests import standin_gpu
from tests.calibration.test_calibrate import recipe_for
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
    monkeypatch.setattr(dispatch, "STEP_ON_CPU", 50 * 128)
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
    monkeypatch.setattr(dispatch, "FREE_ON_CPU", 0)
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


def one_layer_of(experts, folder):
    sizes = {"num_hidden_layers": 1, "moe_intermediate_size": 32, "num_experts_per_tok": 4}
    return build_tiny_model("qwen3_moe", folder, num_local_experts=experts, **sizes)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["gptq", "best"])
def test_launches_and_syncs_for_each_batch_do_not_grow_with_the_experts(
    tmp_path, monkeypatch, method
):
    monkeypatch.setattr(memory, "MAX_TOKENS_ON_GPU", 64)

    def for_each_batch(experts):
        folder, counted = one_layer_of(experts, tmp_path / f"{experts}"), []
        spec = recipe_for(StreamedModel(folder, "cpu"), "fp8", method)
        for tokens in (TOKENS[:2], TOKENS):
            out = tmp_path / f"{experts}-{len(tokens)}"
            with standin_gpu.machine(), standin_gpu.recording() as events:
                assert calibrate(folder, tokens, spec, out, "cuda:0").passed
            assert not events.problems
            counted.append(np.array([events.launches, events.syncs]))
        return counted[1] - counted[0]

    few, many = for_each_batch(16), for_each_batch(256)
    assert (few > 0).all() and (many <= 2 * few).all()


def test_a_forward_pass_takes_as_few_launches_with_many_experts(tmp_path):
    def counted(experts):
        folder = one_layer_of(experts, tmp_path / f"{experts}")
        with standin_gpu.machine(capability=8.0):
            model = StreamedModel(folder, "cuda:0")
            layer, states = model.layer(0), model.embed(TOKENS)
            with standin_gpu.recording() as events:
                layer.run(states)
        assert not events.problems
        return np.array([events.launches, events.syncs])

    assert (counted(256) <= 2 * counted(16)).all()
