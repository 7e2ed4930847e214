import pytest

from quant_pipeline.errors import Refusal
from quant_pipeline.planning.feasibility import assess, make_spec
from tests.preflight.rehearsal.helpers import LLAMA_8B, QWEN3_235B, config_only, request
from tests.tiny_models import build_tiny_model


@pytest.fixture
def llama(tmp_path):
    return lambda **changes: config_only(tmp_path, LLAMA_8B, num_hidden_layers=12, **changes)


@pytest.fixture
def experts(tmp_path):
    return config_only(tmp_path, QWEN3_235B, num_hidden_layers=2, num_experts=8)


def kinds(spec):
    return {name.rpartition(".")[2] for name in spec.linears}


@pytest.mark.parametrize(
    ("width", "tp", "group"), [(384, 1, 128), (384, 2, 64), (384, 4, 32), (576, 1, 64), (96, 1, 32)]
)
def test_int4_takes_the_largest_group_that_fits_every_rank(llama, width, tp, group):
    spec = make_spec(request("int4_awq", tp=tp), llama(intermediate_size=width))
    assert spec.int4_group == group
    assert len(spec.linears) == 12 * 7


def test_int4_takes_no_group_that_an_engine_lacks(llama):
    spec = make_spec(request("int4_awq", engine=["trtllm"]), llama(intermediate_size=96))
    assert spec.int4_group == 128
    assert "down_proj" not in kinds(spec)


def test_a_width_that_no_block_divides_is_left_with_a_warning(llama):
    outcome = assess(request("mxfp4"), llama(intermediate_size=200))
    left = {row["name"]: row["left"] for row in outcome.facts["layers"] if row["left"]}
    assert left == {"model.layers.*.mlp.down_proj": "its 200 inputs do not make whole groups of 32"}
    assert {finding.severity for finding in outcome.findings} == {"warning"}


def test_an_exclusion_takes_its_whole_fused_group(llama, experts):
    spec = make_spec(request("fp8", exclude=["layers.0.mlp.experts.3.up_proj"]), experts)
    assert {name.split(".")[2] for name in spec.linears if ".experts." in name} == {"1"}
    spec = make_spec(request(exclude=["k_proj"]), llama())
    assert kinds(spec) == {"o_proj", "gate_proj", "up_proj", "down_proj"}


def test_a_glob_names_whole_parts(llama):
    spec = make_spec(request(exclude=["model.layers.1"]), llama())
    assert {int(name.split(".")[2]) for name in spec.linears} == set(range(12)) - {1}


def test_a_glob_that_matches_nothing_is_reported(llama):
    (warning,) = assess(request(exclude=["dwon_proj"]), llama()).findings
    assert (warning.severity, warning.subject) == ("warning", "--exclude dwon_proj")


def test_routers_are_never_quantized(experts):
    assert "gate" not in kinds(make_spec(request("fp8"), experts))


def test_only_a_budget_brings_a_wider_candidate(llama):
    assert make_spec(request(), llama()).wider is None
    assert make_spec(request(bits=6), llama()).wider == "fp8"
    assert make_spec(request("mxfp4", max_kl=0.1), llama()).wider == "mxfp8"


@pytest.mark.parametrize(
    ("options", "changes", "said"),
    [
        ({"tp": 3}, {}, "32 heads do not divide among 3 ranks"),
        ({"tp": 4}, {"intermediate_size": 96}, "smaller --tp, or --exclude down_proj"),
        ({"rotate": 128}, {"intermediate_size": 576}, "largest rotation that fits is --rotate 64"),
        ({"exclude": ["*"]}, {}, "No layer is left"),
        ({"bits": 5, "exclude": ["down_proj"]}, {}, "minimum of 7.597"),
    ],
)
def test_refusals_name_the_cause_and_the_fix(llama, options, changes, said):
    with pytest.raises(Refusal, match=said):
        make_spec(request(**options), llama(**changes))


@pytest.mark.parametrize(
    ("format", "options", "said"),
    [
        ("nvfp4", {}, "global scale"),
        ("int4_awq", {"exclude": ["layers.0"]}, "any that stay unquantized"),
        ("mxfp4", {"bits": 6}, "a budget may leave some"),
        ("mxfp4", {"rotate": 32, "engine": ["vllm"]}, "routed experts"),
    ],
)
def test_experts_that_an_engine_would_misread_are_refused(experts, format, options, said):
    with pytest.raises(Refusal, match=said):
        make_spec(request(format, **options), experts)


def test_a_decoder_without_linear_layers_is_refused(tmp_path):
    with pytest.raises(Refusal, match="Conv1D"):
        assess(request(), build_tiny_model("gpt2", tmp_path))


def test_weights_that_no_linear_holds_are_not_passed_over(tmp_path):
    with pytest.raises(Refusal, match=r"% of the decoder's weights, such as .*conv1d"):
        assess(request(), build_tiny_model("qwen3_5", tmp_path, linear_conv_kernel_dim=512))
