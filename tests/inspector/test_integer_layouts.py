"""GPTQ's and AWQ's layouts, act order, zero points and int8, in `check` and as a source."""

import pytest
import torch

from quant_pipeline.checkpoint.encoded import plain_headers
from quant_pipeline.errors import Refusal
from quant_pipeline.inspector.checkpoint import status
from quant_pipeline.inspector.numbers.reader import read_linears
from quant_pipeline.inspector.stored import StoredCheckpoint
from quant_pipeline.models.decoding import read_plain
from quant_pipeline.models.source import Source
from quant_pipeline.serving.logs import EngineFailure, emulation_gap
from tests.inspector.helpers import Checkpoint, caught, errors
from tests.integer_layouts import publish
from tests.loadtest.exports import make_export
from tests.tiny_models import build_tiny_model

CT = "compressed-tensors"
DOWN = "model.layers.0.mlp.down_proj"
ZERO_POINTS, ACT_ORDER, INT8 = {"symmetric": False}, {"act_order": True}, {"bits": 8}
AUTO_ROUND = {"quant_method": "auto-round"}


@pytest.fixture
def published(tmp_path):
    def make(layout, architecture="llama", **options):
        source = build_tiny_model(architecture, tmp_path / "source")
        made = Checkpoint(tmp_path / "published", source)
        made.facts = publish(source, made.folder, layout, **options)
        return made

    return make


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("gptq", {}),
        ("gptq", ZERO_POINTS | ACT_ORDER),
        ("gptq", INT8 | ZERO_POINTS | {"group": None}),
        ("gptq", ZERO_POINTS | {"group": 48}),  # The last group is partial.
        ("gptq_v2", ZERO_POINTS),
        ("gptq", ZERO_POINTS | AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"}),
        ("gptq_v2", ZERO_POINTS | AUTO_ROUND | {"packing_format": "auto_round"}),
        ("awq", ZERO_POINTS),
        ("awq", INT8 | ZERO_POINTS),
        ("awq", ZERO_POINTS | AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}),
        (CT, ZERO_POINTS | ACT_ORDER),
        (CT, INT8),
        (CT, INT8 | ZERO_POINTS | {"group": None}),
    ],
)
def test_the_checks_and_a_source_read_the_same_values(published, layout, options):
    made = published(layout, **options)
    stored, plain = StoredCheckpoint(made.folder), plain_headers(made.folder)
    assert plain.keys() == plain_headers(made.source).keys()
    for name, expected in made.facts.items():
        assert torch.equal(read_plain(plain[name]), expected.bfloat16())
    names = [f"model.layers.{layer}.self_attn.k_proj" for layer in (0, 1)]
    expected = torch.stack([made.facts[f"{name}.weight"] for name in names])
    assert torch.equal(read_linears(stored, names)[0], expected)
    assert len(stored.known) == 14 and not errors(made.check())


@pytest.mark.parametrize(
    ("layout", "architecture", "options"),
    [("gptq", "llama", ACT_ORDER), ("awq", "qwen3_moe", ZERO_POINTS), (CT, "llama", INT8)],
)
def test_layers_are_compared_with_the_source(published, layout, architecture, options):
    made = published(layout, architecture, **options)
    assert status(findings := made.check(source=True, deep=True)) == "passed", findings
    with made.tensors() as tensors:
        tensors[
            f"model.layers.0.self_attn.o_proj.{'weight_scale' if layout == CT else 'scales'}"
        ] *= 2
    caught(made.check(source=True), "packed-values", "layers.0")


def test_experts_of_a_source_are_read_in_stacks(published):
    made = published("gptq", "qwen3_moe", **ZERO_POINTS, **ACT_ORDER)
    source = Source(made.folder)
    experts = [x for x in source.inventory.linears.values() if x.name.endswith("down_proj")]
    expected = torch.stack([made.facts[linear.weight] for linear in experts])
    assert torch.equal(source.stack(experts), expected.bfloat16())


def test_a_source_is_quantized_again_without_its_own_config(published, tmp_path):
    source = published("gptq", **ACT_ORDER).folder
    (source / "quantize_config.json").write_text('{"bits": 4}')
    made = Checkpoint(make_export(source, tmp_path, "fp8_dynamic").checkpoint, source)
    assert status(findings := made.check("vllm", source=True, deep=True)) == "passed", findings
    assert not (made.folder / "quantize_config.json").exists()


def test_per_layer_rules_decide_each_layers_bits(published, tmp_path):
    made = published("gptq", dynamic={r"+:.*layers\.0\.mlp\.down": {"bits": 8}})
    caught(made.check(), "tensors-match-scheme", DOWN)
    with pytest.raises(Refusal, match="not those that the quantization_config describes"):
        plain_headers(made.folder)

    wide = Checkpoint(tmp_path / "wide", made.source)
    values = publish(made.source, wide.folder, "gptq", bits=8)
    with made.tensors() as tensors, wide.tensors() as others:
        tensors |= {name: x for name, x in others.items() if name.startswith(DOWN)}
    assert status(made.check("vllm", "sglang")) == "passed"
    decoded = read_plain(plain_headers(made.folder)[f"{DOWN}.weight"])
    assert torch.equal(decoded, values[f"{DOWN}.weight"].bfloat16())


@pytest.mark.parametrize(
    ("layout", "options", "engine", "gpu", "words"),
    [
        ("gptq", {}, "vllm", "t4", None),
        ("gptq", INT8, "sglang", "h100", None),
        ("gptq", {}, "sglang", "t4", "compute capability 8.0"),
        ("gptq", {}, "trtllm", None, "no loader"),
        ("gptq", ACT_ORDER, "vllm", None, "act order"),
        ("gptq", {"group": None, "desc_act": True}, "vllm", None, None),
        ("gptq", {"dynamic": {"+:.*lm_head": {"desc_act": True}}}, "vllm", None, "act order"),
        ("gptq", ACT_ORDER, "sglang", None, None),
        ("gptq", ZERO_POINTS, "vllm", None, "only with symmetric"),
        ("gptq", ZERO_POINTS, "sglang", None, "only with symmetric"),
        ("gptq", {"checkpoint_format": "marlin"}, "vllm", None, "plain packing"),
        ("gptq_v2", AUTO_ROUND | {"packing_format": "auto_round"}, "vllm", None, "packing_format"),
        ("awq", ZERO_POINTS, "vllm", "h100", None),
        ("awq", ZERO_POINTS, "vllm", "v100", "compute capability 7.5"),
        ("awq", ZERO_POINTS | INT8, "vllm", None, "only with 4 bits"),
        ("awq", ZERO_POINTS | INT8, "sglang", None, None),
        ("awq", {}, "sglang", None, "only in float16"),
        ("awq", {"version": "gemv"}, "sglang", None, "other than GEMM"),
        ("awq", {"modules_to_not_convert": ["mlp.gate"]}, "vllm", None, "exclusion 'mlp.gate'"),
        (CT, ACT_ORDER, "vllm", None, "act order"),
        (CT, INT8, "vllm", "b200", None),
    ],
)
def test_what_each_engine_refuses(published, layout, options, engine, gpu, words):
    findings = published(layout, **options).check(engine, gpu=gpu)
    if words is None:
        assert status(findings) == "passed", findings
    else:
        assert any(words in finding.message for finding in errors(findings)), findings


def test_sglang_needs_marlins_tiles(tmp_path):
    made = Checkpoint(
        tmp_path / "b", build_tiny_model("llama", tmp_path / "a", intermediate_size=192)
    )
    publish(made.source, made.folder, "gptq")
    assert "64 x 128" in caught(made.check("sglang"), "shard-groups", "down_proj").message
    assert not errors(made.check("vllm"))


@pytest.mark.parametrize(
    ("edit", "words"), [(lambda g: g.flip(0), "config denies"), (lambda g: g + 1, "declared size")]
)
def test_a_wrong_g_idx_is_an_error(published, edit, words):
    made = published("gptq")
    with made.tensors() as tensors:
        tensors[f"{DOWN}.g_idx"] = edit(tensors[f"{DOWN}.g_idx"])
    assert words in caught(made.check(), "tensors-match-scheme", "g_idx").message


def test_gptq_is_not_blamed_for_sglangs_emulation_lacking_marlin():
    def gap(method):
        log = f"ValueError: Unknown quantization method: {method}. Must be one of ['fp8', 'awq']"
        return emulation_gap("sglang", EngineFailure("its server exited with status 1", log))

    assert gap("gptq").severity == "unchecked" and gap("hqq") is None


def test_three_bits_are_unchecked(published):
    made = published("gptq")
    with made.json() as config:
        config["quantization_config"]["bits"] = 3
    assert status(made.check()) == "unchecked"
    caught(made.check("vllm"), "engine-format", "quantization_config")
