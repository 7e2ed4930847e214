"""Damage of any kind, at any size of model, is reported; and what is sound is not."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.damage.cases import CALIBRATION, Checkpoints, Export
from benchmarks.damage.kinds import KINDS
from quant_pipeline.calibration.calibrate import refit
from quant_pipeline.calibration.codes import Codes
from quant_pipeline.engines.contract import COMPRESSED_TENSORS
from quant_pipeline.engines.engine import parse_engine
from quant_pipeline.export.checkpoint import write_checkpoint
from quant_pipeline.inspector.checkpoint import status
from quant_pipeline.planning.feasibility import make_spec
from tests.inspector.helpers import Checkpoint, caught, errors
from tests.tiny_models import example_config

LAYER = "model.layers.1"
SAMPLE = [
    Export("llama", "nvfp4", "best", "vllm"),
    Export("llama", "int4_awq", "gptq", "trtllm"),
    Export("llama", "mxfp8", "rtn", "vllm"),
    Export("qwen3_moe", "fp8", "best", "trtllm"),
    Export("qwen3_moe", "mxfp4", "rtn", "vllm"),
]
# The omitted seeds draw damage that does no harm, so nothing would be asserted about them.
SEEDS = sorted({*range(45)} - {0, 1, 3, 6, 7, 11, 19, 22, 23, 24, 25, 26, 29, 32, 37})


def test_random_damage_that_harms_is_reported(tmp_path):
    """`python -m benchmarks.damage` runs the same on more seeds and checkpoints."""
    checkpoints = Checkpoints(tmp_path, SAMPLE)
    assert {checkpoints.status(one, checkpoints.healthy(one)) for one in SAMPLE} == {"passed"}
    harmful = [case for case in map(checkpoints.case, SEEDS) if case.is_harmful]
    assert {case.kind for case in harmful} == KINDS.keys()
    assert {case.export for case in harmful} == set(SAMPLE)
    assert [case for case in harmful if not case.is_reported] == []


def exchange(made, first, second):
    with made.tensors() as tensors:
        for name in [name for name in tensors if name.startswith(f"{first}.weight")]:
            other = name.replace(first, second)
            tensors[name], tensors[other] = tensors[other], tensors[name]


@pytest.mark.plants("packed-values")
@pytest.mark.parametrize(
    ("format", "options", "first", "second"),
    [
        ("nvfp4", {"method": "best"}, "mlp.gate_proj", "mlp.up_proj"),
        ("int4_awq", {}, "self_attn.k_proj", "self_attn.v_proj"),
        ("fp8", {"method": "best"}, "self_attn.q_proj", "self_attn.o_proj"),
        ("fp8", {"architecture": "qwen3_moe"}, "mlp.experts.0.up_proj", "mlp.experts.3.up_proj"),
    ],
)
def test_exchanged_weights_are_named(checkpoint, format, options, first, second):
    made = checkpoint(format, **options)
    exchange(made, f"{LAYER}.{first}", f"{LAYER}.{second}")
    finding = caught(made.check(source=True), "packed-values", LAYER)
    assert first in finding.subject + finding.message
    assert second in finding.subject + finding.message


def test_margins_shrink_with_a_models_errors(tmp_path):
    """Freshly initialized layers hardly move the logits, so any fixed margin would hide this."""
    export, checkpoints = Export("plain", "fp8", "rtn", "vllm"), Checkpoints(tmp_path, [])
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(example_config("llama")).save_pretrained(tmp_path / "plain")
    made = Checkpoint(checkpoints.healthy(export), checkpoints.source(export))
    assert not errors(made.check(source=True, deep=True))
    exchange(made, f"{LAYER}.mlp.gate_proj", f"{LAYER}.mlp.up_proj")
    assert "up_proj" in caught(made.check(source=True), "packed-values", "gate_proj").subject
    with made.tensors() as tensors:
        tensors["model.layers.0.mlp.down_proj.weight_scale"] *= 2
    caught(made.check(source=True, deep=True), "answers-agree", "logits")


@pytest.mark.parametrize(
    ("format", "damage", "rule"),
    [
        ("int4_awq", lambda s: s * 1.4, "function-kept"),  # Its norms hold folds too.
        ("nvfp4", lambda s: s.T.reshape(s.shape), "packed-values"),
    ],
    ids=["too large", "transposed"],
)
def test_wrong_scales_show_under_four_bit_rounding(checkpoint, format, damage, rule):
    made, name = checkpoint(format, method="gptq"), f"{LAYER}.self_attn.o_proj.weight_scale"
    with made.tensors() as tensors:
        tensors[name] = damage(tensors[name])
    finding = caught(made.check(source=True), rule, f"{LAYER}.self_attn")
    assert "Wrong scales" in finding.message


@pytest.mark.parametrize(
    ("format", "claim"), [("int4_awq", {"dynamic": True}), ("mxfp8", {"symmetric": False})]
)
def test_weights_that_no_packing_can_hold(checkpoint, format, claim):
    made = checkpoint(format)
    with made.json() as config:
        config["quantization_config"]["config_groups"]["group_0"]["weights"] |= claim
    caught(made.check(), "tensors-match-scheme", "config_groups.group_0")


def test_codes_that_the_config_gives_no_scheme(checkpoint):
    made = checkpoint("fp8")
    with made.json() as config:
        config["quantization_config"]["config_groups"] = {}
    assert "no scheme" in caught(made.check(), "tensors-match-scheme", "model.layers").message


@pytest.mark.parametrize("expert", [0, 30])
def test_a_wrong_scale_in_one_of_many_experts(checkpoint, expert):
    many = (("num_local_experts", 31),)
    made = checkpoint("nvfp4", architecture="qwen3_moe", model=many, method="gptq")
    assert not errors(made.check(source=True))
    name = f"{LAYER}.mlp.experts.{expert}"
    with made.tensors() as tensors:
        tensors[f"{name}.down_proj.weight_global_scale"] *= 1.5
    assert [f.subject for f in made.check(source=True) if f.severity == "error"] == [name]


def test_an_input_scale_that_clips(checkpoint):
    made, name = checkpoint("fp8"), f"{LAYER}.mlp.down_proj"
    with made.tensors() as tensors:
        tensors[f"{name}.input_scale"] /= 16
    assert "clips" in caught(made.check(deep=True), "packed-values", name).message


def test_a_wrong_stored_shape(checkpoint):
    made, name = checkpoint("int4_awq"), f"{LAYER}.mlp.down_proj.weight_shape"
    with made.tensors() as tensors:
        tensors[name] = tensors[name].flip(0)
    caught(made.check(deep=True), "tensors-match-scheme", name)


def test_a_norm_stored_in_eight_bits(checkpoint):
    made = checkpoint("nvfp4")
    with made.tensors() as tensors:
        tensors["model.norm.weight"] = tensors["model.norm.weight"].to(torch.float8_e4m3fn)
    caught(made.check(source=True), "tensors-match-scheme", "model.norm.weight")


@pytest.mark.parametrize(
    ("part", "key", "value"),
    [
        ("weights", "type", "int"),
        ("weights", "group_size", 8),
        ("input_activations", "num_bits", 5),
    ],
)
def test_an_unknown_scheme_that_cannot_exist(checkpoint, part, key, value):
    made = checkpoint("nvfp4")
    with made.json() as config:
        config["quantization_config"]["config_groups"]["group_0"][part][key] = value
    assert str(value) in caught(made.check(), "tensors-match-scheme", "group_0").message


@pytest.mark.parametrize("wide", [LAYER, "self_attn"])
def test_a_mixed_plan_raises_no_false_alarm(healthy, tmp_path, wide):
    """Its wide linears are fitted to cancel the narrow ones' error, which is far above theirs."""
    made = healthy("nvfp4")
    spec = make_spec(made.request.model_copy(update={"method": "best", "bits": 7}), made.source)
    plan = {name: spec.wider if wide in name else "nvfp4" for name in spec.linears}
    assert refit(made.source, CALIBRATION, spec, plan, tmp_path / "codes", "cpu").passed
    codes, out = Codes(tmp_path / "codes"), tmp_path / "mixed"
    write_checkpoint(made.source, codes, COMPRESSED_TENSORS, [parse_engine("vllm")], out)
    findings = Checkpoint(out, made.source).check(source=True, deep=True)
    assert status(findings) == "passed", findings
