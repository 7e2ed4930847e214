"""Faults that leave valid names, shapes and scales."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from quant_pipeline.calibration.checks import check_calibration
from quant_pipeline.calibration.codes import Codes, layer_file
from quant_pipeline.formats import FORMATS
from quant_pipeline.inspector.checkpoint import status
from quant_pipeline.schema import steps
from tests.inspector.helpers import caught, errors, flatten
from tests.pairs import pairs

plants = pytest.mark.plants
LAYER = "model.layers.1"


def swap_nibbles(packed):
    raw = packed.view(torch.uint8)
    raw.copy_((raw >> 4) | (raw << 4))


@pytest.mark.parametrize(("format", "engine"), pairs(FORMATS, ["vllm", "trtllm"]))
def test_our_exports_pass_everything(healthy, format, engine):
    """`best` rescales, permutes and rotates, so its weights are nothing like the source's."""
    made = healthy(format, engine, method="best")
    checks = made.asset_checks()
    assert checks.keys() == steps.EXPORT.checks.keys()
    findings = [*made.check(engine, source=True, deep=True), *flatten(checks)]
    assert status(findings) == "passed", findings


@pytest.mark.parametrize(
    "options",
    [
        {"rotate": 32},
        {"kv_cache": "fp8"},
        {"architecture": "mixtral"},
        {"architecture": "qwen3_moe", "model": (("stacked_experts", True),)},
        {"architecture": "qwen3_5_multimodal"},
        {"architecture": "gemma3", "model": (("dtype", "float32"), ("sharded", True))},
    ],
    ids=str,
)
def test_our_exports_pass_with_every_option(healthy, options):
    made = healthy("mxfp4", method="best", **options)
    findings = made.check("vllm", source=True, deep=True)
    assert [finding.severity for finding in findings] == ["info"], findings
    assert not errors(flatten(made.asset_checks()))


def test_modelopts_mxfp4_is_measured_separately(healthy):
    findings = healthy("mxfp4", "trtllm").asset_checks()["logits_match_plan"]
    assert "FP8 inputs" in caught(findings, "function-kept", "modelopt", "info").message


@plants("function-kept")
def test_a_fold_that_its_readers_do_not_undo(checkpoint):
    made = checkpoint("int4_awq")
    with made.tensors() as tensors:
        tensors[f"{LAYER}.post_attention_layernorm.weight"][::2] *= 2
    finding = errors(made.check(source=True))[0]
    assert (finding.rule, finding.subject) == ("function-kept", f"{LAYER}.mlp")
    assert "post_attention_layernorm" in finding.message
    caught(made.asset_checks()["logits_match_plan"], "function-kept", LAYER)


@plants("function-kept")
def test_a_fold_that_forgets_the_router(checkpoint):
    made = checkpoint("int4_awq", architecture="qwen3_moe", method="gptq")
    with made.tensors() as tensors:
        name = f"{LAYER}.mlp.gate.weight"
        tensors[name] = load_file(made.source / "model.safetensors")[name]
    findings = made.asset_checks()["logits_match_plan"]
    caught(findings, "packed-values", name)
    caught(findings, "function-kept", "logits")


def test_a_lost_rotation(checkpoint):
    made = checkpoint("mxfp4", rotate=32)
    with made.json() as config:
        del config["quantization_config"]["transform_config"]
    caught(made.check(source=True), "packed-values", "model.layers.0")
    caught(made.asset_checks()["logits_match_plan"], "function-kept", "logits")


@plants("packed-values")
@pytest.mark.parametrize(
    ("format", "engine", "tensor", "damage"),
    [
        ("nvfp4", "vllm", "self_attn.k_proj.weight_packed", swap_nibbles),
        ("int4_awq", "vllm", "mlp.up_proj.weight_packed", swap_nibbles),
        ("int4_awq", "trtllm", "mlp.down_proj.weight", swap_nibbles),
        ("mxfp4", "trtllm", "self_attn.o_proj.weight", torch.Tensor.zero_),
        ("nvfp4", "vllm", "mlp.down_proj.weight_global_scale", torch.Tensor.reciprocal_),
        ("fp8", "trtllm", "self_attn.v_proj.weight_scale", lambda scale: scale.mul_(1.5)),
    ],
)
def test_wrong_packed_values(checkpoint, format, engine, tensor, damage):
    made, linear = checkpoint(format, engine), f"{LAYER}.{tensor.rpartition('.')[0]}"
    with made.tensors() as tensors:
        damage(tensors[f"{LAYER}.{tensor}"])
    assert not errors(made.check(engine))
    finding = caught(made.check(source=True), "packed-values", LAYER)
    assert linear in finding.subject + finding.message
    caught(made.asset_checks()["logits_match_plan"], "packed-values", linear)


@plants("packed-values")
def test_one_wrong_code_fails_the_export(checkpoint):
    made = checkpoint("mxfp4")
    with made.tensors() as tensors:
        tensors[f"{LAYER}.mlp.up_proj.weight_packed"][5, 5] ^= 1
    caught(made.asset_checks()["logits_match_plan"], "packed-values", "up_proj")


@pytest.mark.parametrize(
    ("architecture", "tensor"),
    [
        ("qwen3_moe", f"{LAYER}.mlp.experts.3.down_proj.weight"),
        ("qwen3_5_multimodal", "mtp.fc.weight"),
    ],
)
def test_wrong_values_that_a_probe_may_never_reach(checkpoint, architecture, tensor):
    made = checkpoint("fp8", architecture=architecture)
    with made.tensors() as tensors:
        tensors[tensor] = tensors[tensor].float().flip(0).to(tensors[tensor].dtype)
    subject = tensor.removesuffix(".weight")
    caught(made.check(source=True), "packed-values", subject)
    caught(made.asset_checks()["logits_match_plan"], "packed-values", subject)


def test_an_inverted_input_scale(checkpoint):
    made, name = checkpoint("nvfp4"), f"{LAYER}.mlp.down_proj"
    with made.tensors() as tensors:
        tensors[f"{name}.input_global_scale"] *= 1e4
    assert "input scale" in caught(made.check(deep=True), "packed-values", name).message


@plants("answers-agree")
def test_deep_names_the_first_layer_that_goes_wrong(checkpoint):
    made = checkpoint("fp8", model=(("num_hidden_layers", 5),))
    with made.tensors() as tensors:
        for layer in (2, 4):
            tensors[f"model.layers.{layer}.mlp.down_proj.weight_scale"] *= 16
    compared = made.check(source=True, deep=True)
    caught(compared, "answers-agree", "logits")
    for findings in (compared, made.check(deep=True)):
        assert findings[0].subject.startswith("model.layers.2.mlp.down_proj")


def test_changed_embeddings_are_judged_by_the_logits(checkpoint):
    made = checkpoint("fp8")
    with made.tensors() as tensors:
        tensors["model.norm.weight"] *= 2
    caught(made.check(source=True), "answers-agree", "logits")
    with made.tensors() as tensors:
        tensors["lm_head.weight"] /= 2
    assert not errors(made.check(source=True))


def test_deep_names_a_layer_that_gives_nan(checkpoint):
    made = checkpoint("int4_awq")
    with made.tensors() as tensors:
        tensors[f"{LAYER}.input_layernorm.weight"][0] = torch.nan
    caught(made.check(deep=True), "function-kept", LAYER)


@pytest.fixture
def calibrated(healthy, tmp_path):
    """Checks the codes of a mixture of experts, after `edit` has changed a layer's tensors."""
    made = healthy("nvfp4", "vllm", "qwen3_moe")

    def check(edit=None, **facts):
        made.codes.save(tmp_path)
        if edit:
            tensors = {k: t.clone() for k, t in load_file(layer_file(tmp_path, 1)).items()}
            edit(tensors)
            layer_file(tmp_path, 1).unlink()
            save_file(tensors, layer_file(tmp_path, 1))
        changed = {key: made.facts[key] | facts.get(key, {}) for key in ("fold_error", "tokens")}
        return check_calibration(Codes(tmp_path), changed)

    return check


def test_healthy_calibration(calibrated):
    checks = calibrated()
    assert checks.keys() == steps.CALIBRATION.checks.keys()
    assert not errors(flatten(checks))


@plants("function-kept")
@pytest.mark.parametrize("error", [0.1, float("nan")])
def test_calibration_whose_fold_changed_a_layer(calibrated, error):
    caught(calibrated(fold_error={LAYER: error})["folding_kept_function"], "function-kept", LAYER)


@plants("scales-finite")
def test_calibration_with_a_nan_scale(calibrated):
    name = f"{LAYER}.self_attn.o_proj"
    checks = calibrated(lambda tensors: tensors[f"nvfp4/{name}/block_scales"][0].fill_(torch.nan))
    caught(checks["scales_are_finite"], "scales-finite", name)


@plants("expert-coverage")
def test_an_idle_expert_warns_and_a_missing_scale_fails(calibrated):
    expert = f"{LAYER}.mlp.experts.1"
    idle = calibrated(tokens={f"{expert}.up_proj": 0})["every_layer_covered"]
    assert not errors(idle) and any(finding.rule == "expert-coverage" for finding in idle)
    lacking = calibrated(lambda tensors: tensors.pop(f"nvfp4/{expert}.up_proj/input_scale"))
    caught(lacking["every_layer_covered"], "expert-coverage", expert)


@plants("layers-quantized")
def test_a_planned_layer_without_codes_or_tokens(calibrated):
    name = f"{LAYER}.self_attn.o_proj"
    caught(calibrated(tokens={name: 0})["every_layer_covered"], "layers-quantized", name)
    checks = calibrated(lambda tensors: [tensors.pop(key) for key in list(tensors) if name in key])
    caught(checks["every_layer_covered"], "layers-quantized", name)
