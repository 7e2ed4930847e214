"""`--layer`: what it names, what it refuses, and what it advises."""

import re
from functools import cache

import pytest

from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import FORMATS
from quant_pipeline.models.inventory import take_inventory
from quant_pipeline.planning.assignment import linears_named
from quant_pipeline.planning.feasibility import assess, select
from quant_pipeline.preflight.estimates import estimate
from quant_pipeline.schema.request import parse_options
from quant_pipeline.schema.spec import QuantSpec
from tests.preflight.rehearsal.helpers import LLAMA_8B, QWEN3_235B, config_only, request
from tests.tiny_models import example_config

DENSE = LLAMA_8B | {"num_hidden_layers": 4, "architectures": ["LlamaForCausalLM"]}
SPARSE = QWEN3_235B | {"num_hidden_layers": 2, "num_experts": 8}


@pytest.fixture(scope="module")
def selected(tmp_path_factory):
    @cache
    def model(items):
        folder = config_only(tmp_path_factory.mktemp("model"), dict(items))
        return read_config(folder), take_inventory(folder)

    def choose(config, format, *layer, **options):
        items = tuple((k, tuple(v) if isinstance(v, list) else v) for k, v in config.items())
        wanted = request(format, layer=layer, **{"engine": "vllm"} | options)
        return select(wanted, *model(items))

    return choose


def formats_of(selection, part):
    plan = selection.spec.plan()
    return {
        plan.get(name, "none") for name in [*plan, *selection.unquantized] if re.search(part, name)
    }


def messages(selection):
    return " ".join(f"{one.subject}: {one.message} {one.fix}" for one in selection.warnings)


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        (" Experts = NVFP4 ", ["experts=nvfp4"]),
        (["shared-experts=FP8-Block", "LAST:2=None"], ["shared_experts=fp8_block", "last:2=none"]),
        ({"mlp": "nvfp4", "first:1": None}, ["mlp=nvfp4", "first:1=none"]),
        ("layers.[0,1].mlp=fp8", ["layers.[0,1].mlp=fp8"]),
        ([{"*.Wqkv": "fp8"}], ["*.Wqkv=fp8"]),
    ],
)
def test_every_spelling_gives_the_same_pins(typed, clean):
    assert parse_options({"layer": typed}).layer == clean


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("experts", "not WHICH=FORMAT"),
        ("=fp8", "not WHICH=FORMAT"),
        ("experts=fp5", "no format named 'fp5'.* or none"),
        ("first:0=fp8", "N from 1 up"),
        ("last=fp8", "N from 1 up"),
        ("mlp=fp8,attention=none", "once for each"),
    ],
)
def test_a_malformed_pin_is_refused(typed, said):
    with pytest.raises(Refusal, match=said):
        parse_options({"layer": [typed]})


@pytest.mark.parametrize(
    ("architecture", "attention", "experts", "shared"),
    [
        ("llama", r"self_attn", None, None),
        ("opt", r"self_attn", None, None),
        ("gpt_neox", r"\.attention\.", None, None),
        ("qwen3_5_multimodal", r"(self|linear)_attn", None, None),
        ("mixtral", r"self_attn", r"\.w[123]$", None),
        ("deepseek_v3", r"self_attn", r"\.experts\.", r"shared_experts"),
        ("granitemoeshared", r"self_attn", r"\.experts\.|_moe\.", None),
        ("qwen2_moe", r"self_attn", r"\.experts\.", r"shared_expert\."),
        # Every block is called `mixer` here, so no name could tell.
        ("nemotron_h", r"\.([qkvo]|in|out)_proj$", r"\.experts\.", r"shared_experts"),
    ],
)
def test_roles_follow_the_wiring(tmp_path, architecture, attention, experts, shared):
    example_config(architecture).save_pretrained(tmp_path)
    inventory = take_inventory(tmp_path)
    names = {name for name, linear in inventory.linears.items() if not linear.kept}

    def named(role):
        return {linear.name for linear in linears_named(inventory, role)}

    for role, pattern in {
        "attention": attention,
        "experts": experts,
        "shared_experts": shared,
    }.items():
        assert named(role) == {name for name in names if pattern and re.search(pattern, name)}
        assert bool(named(role)) == bool(pattern)
    assert named("mlp") == names - named("attention")


def test_the_last_match_wins_and_the_format_covers_the_rest(selected):
    chosen = selected(DENSE, "nvfp4", "attention=fp8", "first:1=none", "last:1=fp8_dynamic")
    assert formats_of(chosen, r"layers\.0\.") == {"none"}
    assert formats_of(chosen, r"layers\.[12]\.self_attn") == {"fp8"}
    assert formats_of(chosen, r"layers\.[12]\.mlp") == {"nvfp4"}
    assert formats_of(chosen, r"layers\.3\.") == {"fp8_dynamic"}
    assert not chosen.warnings and chosen.spec.head is None


def test_exclude_beats_a_pin(selected):
    chosen = selected(DENSE, "nvfp4", "mlp=fp8", exclude=["down_proj"])
    assert formats_of(chosen, "down_proj") == {"none"}


def test_a_pin_takes_its_fused_group_along_and_says_so(selected):
    chosen = selected(DENSE, "nvfp4", "k_proj=fp8_dynamic", "q_proj=fp8")
    assert formats_of(chosen, "[qkv]_proj") == {"fp8"}
    assert formats_of(chosen, "o_proj") == {"nvfp4"}
    assert "--layer q_proj=fp8: It also applies to model.layers.*.self_attn.k_proj" in messages(
        chosen
    )
    assert formats_of(selected(SPARSE, "nvfp4", "0.mlp.experts.3=fp8"), r"0\.mlp\.exp") == {"fp8"}


def test_a_pin_that_names_nothing_is_reported(selected):
    assert "this model has are attention, mlp" in messages(selected(DENSE, "fp8", "experts=nvfp4"))
    assert "nearest names are attention," in messages(selected(DENSE, "fp8", "attn_tion=nvfp4"))
    assert "No layer is left in this format" in messages(selected(DENSE, "fp8", "*=nvfp4"))


def test_pins_that_leave_nothing_are_refused_with_the_reason(selected):
    with pytest.raises(Refusal, match=r"experts=nvfp4: It matches no.* --layer mlp=nvfp4"):
        selected(DENSE, "nvfp4", "*=none", "experts=nvfp4")


def test_the_head_is_quantized_only_by_name(selected):
    assert selected(DENSE, "fp8", "*=fp8", "last:9=fp8").spec.head is None
    assert selected(DENSE, "nvfp4", "lm_head=fp8").spec.head == "fp8"
    assert selected(DENSE, "nvfp4", "lm_head=fp8", "lm_head=none").spec.head is None
    excluded = selected(DENSE, "nvfp4", "lm_head=fp8", exclude=["lm_*"])
    assert excluded.spec.head is None and not excluded.warnings


@pytest.mark.parametrize(
    ("config", "format", "layer", "options", "cause", "fix"),
    [
        (
            SPARSE,
            "nvfp4",
            ["experts=fp8_block"],
            {"engine": "trtllm"},
            "weight_scale_inv",
            "experts=fp8",
        ),
        (
            SPARSE,
            "fp8",
            ["experts=nvfp4"],
            {"engine": "transformers"},
            "global scale",
            "experts=mxfp4",
        ),
        (
            DENSE,
            "fp8",
            ["mlp=w4a8"],
            {"engine": "sglang"},
            "only in routed experts",
            "mlp=int4_awq",
        ),
        (DENSE, "fp8", ["mlp=w4a8"], {"gpu": "b200"}, "serves w4a8 on", "mlp=int4_awq"),
        (DENSE, "nvfp4", ["lm_head=fp8_block"], {}, "lm_head's scales", "lm_head=fp8_dynamic"),
        (
            DENSE,
            "fp8",
            ["lm_head=fp8"],
            {"engine": "trtllm@1.3.0rc15"},
            "drops its scale",
            "lm_head=none",
        ),
        (
            DENSE | {"architectures": ["CohereForCausalLM"], "model_type": "cohere"},
            "fp8",
            ["lm_head=fp8"],
            {},
            "lm_head unquantized",
            "lm_head=none",
        ),
    ],
)
def test_an_unservable_mix_is_refused_with_the_nearest_that_is_served(
    selected, config, format, layer, options, cause, fix
):
    with pytest.raises(Refusal, match=cause) as refusal:
        selected(config, format, *layer, **options)
    offered = re.match(r"Use --layer (\S+?)[;.]", refusal.value.fix)[1]
    assert offered == fix
    assert selected(config, format, offered, **options).spec.linears


def test_an_engine_is_asked_only_about_the_places_that_a_format_has(selected):
    """TensorRT-LLM has no experts in block FP8, and SGLang nothing but experts in w4a8."""
    assert selected(SPARSE, "fp8_block", "experts=nvfp4", engine="trtllm").layouts
    assert selected(SPARSE, "w4a8", "attention=none", engine="sglang").layouts


def test_a_budget_counts_the_pins(selected):
    spec = selected(SPARSE, "nvfp4", "attention=fp8_block", bits=7).spec
    assert spec.wider == "fp8" and all(".experts." in name for name in spec.searched)
    with pytest.raises(Refusal, match=r"--layer pins: .* minimum of 5\.6"):
        selected(SPARSE, "nvfp4", "attention=fp8_block", bits=4.6)
    with pytest.raises(Refusal, match="nothing to decide"):
        selected(DENSE, "nvfp4", "*=nvfp4", max_kl=0.1)


def test_a_kernels_tiles_are_checked_on_each_rank(selected):
    assert not selected(SPARSE, "w4a8", tp=2).warnings
    with pytest.raises(Refusal, match=r"384 on each rank|384 x 4096 on each rank"):
        selected(SPARSE, "w4a8", tp=4)
    with pytest.raises(Refusal, match="fp8_block does not fit"):
        selected(SPARSE, "fp8_block", tp=8)


@pytest.mark.parametrize("format", FORMATS)
def test_rtn_needs_text_only_for_a_scale(selected, format):
    def is_data_free(*layer, **options):
        return selected(DENSE, format, *layer, **{"method": "rtn"} | options).spec.data_free

    assert is_data_free() == (format not in ("fp8", "nvfp4", "int4_awq"))
    assert is_data_free(engine="trtllm") == (is_data_free() and format not in ("mxfp4", "w4a8"))
    assert not is_data_free(method="gptq")
    assert not is_data_free(fold=True)
    assert is_data_free(fold=False) == (format not in ("fp8", "nvfp4"))
    assert not is_data_free(kv_cache="fp8")
    assert not is_data_free(max_kl=0.1)
    assert not is_data_free("lm_head=fp8")


@pytest.mark.parametrize(
    ("format", "gpu", "engine", "fast"),
    [
        ("nvfp4", "h100", "vllm", "fp8_dynamic"),
        ("nvfp4", "h100", "transformers", "fp8_dynamic"),
        ("mxfp8", "l40s", "vllm", "fp8_dynamic"),
        ("fp8_block", "a100", "vllm", "int4_awq"),
        ("mxfp4", "b200", "sglang", "nvfp4"),
        ("nvfp4a16", "b200", "vllm", "nvfp4"),
        ("nvfp4", "b200", "vllm", None),
        ("nvfp4a16", "a100", "vllm", None),
        ("w4a8", "h100", "vllm", None),
        ("nvfp4", None, "vllm", None),
    ],
)
def test_a_gpu_without_fast_kernels_gets_a_warning(selected, format, gpu, engine, fast):
    warnings = selected(DENSE, format, gpu=gpu, engine=engine).warnings
    assert [(one.rule, fast in one.fix) for one in warnings] == [("fast-kernels", True)] * bool(
        fast
    )


@pytest.mark.parametrize("tied", [False, True])
def test_the_estimate_counts_pins_and_the_head(tmp_path, tied):
    folder = config_only(tmp_path, DENSE, tie_word_embeddings=tied)

    def size(*layer):
        wanted = request("nvfp4", layer=layer)
        return estimate(wanted, assess(wanted, folder).facts).bytes

    head, attention = 128256 * 4096, 4 * 4096 * (2 * 4096 + 2 * 1024)
    assert size("lm_head=fp8") - size() == (head if tied else -head)
    assert size("attention=fp8") - size() == attention * 3.5 / 8


def test_a_recipe_without_pins_keeps_its_stored_form():
    spec = QuantSpec("fp8", "gptq", ("a",))
    assert " ".join(spec.as_json()) == "format method linears wider int4_group rotate kv_cache"
    mixed = QuantSpec("fp8", "rtn", ("a",), pinned={"a": "w4a8"}, head="fp8", data_free=True)
    assert QuantSpec.from_json(mixed.as_json()) == mixed
