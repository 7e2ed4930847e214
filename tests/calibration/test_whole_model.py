"""`max`, and `best` on routed experts."""

from dataclasses import replace

import pytest
import torch

from quant_pipeline.calibration.calibrate import calibrate, refit
from quant_pipeline.calibration.codes import Codes
from quant_pipeline.calibration.folding.tracing import Tracer
from quant_pipeline.calibration.methods import method_for
from quant_pipeline.calibration.passes import output_fisher
from quant_pipeline.calibration.passes.expert_fisher import neuron_of_each_row
from quant_pipeline.formats import FORMATS
from quant_pipeline.models.experts import SECOND
from quant_pipeline.runtime.routing import changed_share
from quant_pipeline.runtime.streaming import StreamedModel
from tests.calibration.test_calibrate import TOKENS, calibrated, kl, recipe_for
from tests.tiny_models import build_tiny_model


def tiny(architecture, folder, **config):
    return StreamedModel(build_tiny_model(architecture, folder / "model", **config), "cpu")


@pytest.mark.parametrize("architecture", ["llama", "granitemoe"])
def test_max_beats_best(tmp_path, monkeypatch, architecture):
    monkeypatch.setattr(output_fisher, "MAX_BLOCK_ROWS", 256)
    model = tiny(architecture, tmp_path)
    best, most = (calibrated(model, tmp_path / m, "int4_awq", m) for m in ("best", "max"))
    assert kl(model, most.overlay) < 0.95 * kl(model, best.overlay)


def gain_of_the_loss(model, tokens, out):
    """The ratio of `max`'s KL with and without gradients, if only the experts are quantized."""
    experts = [name for name, one in model.inventory.linears.items() if one.expert is not None]
    spec = replace(recipe_for(model, "int4_awq", "max", fold=False), linears=tuple(experts))
    method, kls = method_for("max", FORMATS["int4_awq"], False), []
    for one in (method, replace(method, weigh_rows=False, saliency=False, two_sided=False)):
        calibrate(model.folder, tokens, spec, out / str(len(kls)), "cpu", one)
        kls.append(kl(model, Codes(out / str(len(kls))).overlay))
    return kls[0] / kls[1]


@pytest.mark.parametrize("architecture", ["granitemoe", "gpt_oss"])
def test_experts_gain_by_the_whole_models_loss(tmp_path, architecture):
    assert gain_of_the_loss(tiny(architecture, tmp_path), TOKENS, tmp_path) < 0.96


def test_the_loss_does_not_harm_experts_with_few_tokens(tmp_path):
    assert gain_of_the_loss(tiny("granitemoe", tmp_path), TOKENS[:1, :16], tmp_path) < 1.05


@pytest.mark.parametrize(
    ("architecture", "neurons"),
    [("granitemoe", lambda n: n.repeat(2)), ("gpt_oss", lambda n: n.repeat_interleave(2))],
)
def test_each_row_of_an_expert_is_matched_to_its_neuron(tmp_path, architecture, neurons):
    layer = tiny(architecture, tmp_path).layer(0)
    numbers = torch.arange(layer.routed.products[SECOND][0][0].columns)
    assert neuron_of_each_row(layer, 2 * len(numbers)).equal(neurons(numbers))


@pytest.mark.parametrize("architecture", ["deepseek_v3", "gpt_oss"])
def test_experts_gain_by_being_fitted_in_order(tmp_path, architecture):
    model, kls = tiny(architecture, tmp_path), []
    for in_order in (False, True):
        method = replace(method_for("best", FORMATS["int4_awq"], True), sequential_experts=in_order)
        out = tmp_path / str(in_order)
        calibrate(model.folder, TOKENS, recipe_for(model, "int4_awq"), out, "cpu", method)
        kls.append(kl(model, Codes(out).overlay))
    assert kls[1] < kls[0]


def test_a_refit_keeps_the_folds_that_the_search_measured(tmp_path):
    model = tiny("llama", tmp_path)
    spec = replace(recipe_for(model, "nvfp4"), method="max", fold=True, wider="fp8")
    calibrate(model.folder, TOKENS, spec, tmp_path / "searched", "cpu")
    refit(model.folder, TOKENS, spec, spec.plan(), tmp_path / "refitted", "cpu")
    searched, refitted = (
        Codes(tmp_path / name).layer(0).tensors for name in ("searched", "refitted")
    )
    assert searched and all(torch.equal(searched[name], refitted[name]) for name in searched)


@pytest.mark.parametrize("wider", ["self_attn", "experts"])
def test_max_refits_a_plan_that_has_the_wider_format(tmp_path, wider):
    model = tiny("granitemoe", tmp_path, num_hidden_layers=1)
    spec = replace(recipe_for(model, "nvfp4", "max"), wider="fp8")
    plan = {name: "fp8" if wider in name else "nvfp4" for name in spec.plan()}
    assert refit(model.folder, TOKENS[:4], spec, plan, tmp_path / "codes", "cpu").passed
    assert Codes(tmp_path / "codes").plan == plan


def wiring_of(model):
    return Tracer(model).wiring(model.layer(0), model.embed(TOKENS[:1, :32]).batches[0])


def test_a_residual_multiplier_is_found(tmp_path):
    wiring = wiring_of(tiny("granitemoe", tmp_path, residual_multiplier=0.22))
    assert (wiring.writer_gain, wiring.experts_gain) == (0.22, 0.22)
    assert len(wiring.writers) == 1 and len(wiring.expert_roles) == 2


def test_experts_that_are_routed_another_way_are_fitted_apart(tmp_path):
    assert not wiring_of(tiny("llama4_text", tmp_path)).expert_roles


def test_only_a_different_choice_counts_as_changed():
    original = torch.tensor([[[0, 1], [2, 3]]])
    assert changed_share(original, torch.tensor([[[1, 0], [2, 4]]])) == 0.25
    assert changed_share(torch.empty(0, 0, 0), torch.empty(0, 0, 0)) is None
