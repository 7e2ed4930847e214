"""A request that can't mean what it says is refused when it is resolved, before any work."""

import json
from pathlib import Path

import pytest
import yaml

from quant_pipeline.errors import Refusal
from quant_pipeline.formats.pins import globs_instead_of
from quant_pipeline.hub.fetch import ModelRef
from quant_pipeline.planning.feasibility import assess
from quant_pipeline.stages.resolve import resolve_request
from quant_pipeline.watch.watchlist import load_watchlist
from tests.assets.conftest import model as model
from tests.assets.conftest import quick as quick
from tests.assets.conftest import text as text
from tests.assets.helpers import as_flags, invoke, json_lines
from tests.preflight.rehearsal.helpers import LLAMA_8B, QWEN3_235B, config_only
from tests.watch.conftest import watch as watch

MODEL = ModelRef("org/model", "0" * 40)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return config_only(tmp_path_factory.mktemp("model"), LLAMA_8B, num_hidden_layers=2)


@pytest.fixture
def resolve(folder):
    def resolve(recorded=(), **given):
        entry, options = load_watchlist().entry_for(MODEL.name, "fp8"), {"device": "cpu"} | given
        return resolve_request(MODEL, "fp8", options, entry, lambda _: folder, recorded)

    return resolve


MISTAKES = [
    ({"exclude": ["re:.*down_proj$"]}, "not regular expressions. Did you mean down_proj?"),
    ({"exclude": ["o_proj", "dwon_proj"]}, "The nearest names are down_proj,"),
    ({"exclude": ["Down_Proj"]}, "The nearest names are down_proj,"),
    ({"exclude": ["down"]}, "The nearest names are down_proj,"),
    ({"exclude": ["mlp.c_proj"]}, "The nearest names are mlp.up_proj,"),
    ({"exclude": ["layers.2"]}, "numbered from 0 to 1"),
    ({"exclude": ["q_proj,k_proj"]}, "once for each glob"),
    ({"exclude": ["attention"]}, "Use --layer attention=none"),
    ({"layer": ["atention=nvfp4"]}, "The nearest names are attention,"),
    ({"layer": ["experts=none"]}, "this model has are attention, mlp, lm_head"),
    ({"layer": ["embed_tokens=fp8"]}, "Only a text decoder's linear layers"),
    ({"layer": ["attention=nvfp4", "mlp=w4a8"]}, "Give --format one that it holds: nvfp4, w4a8"),
    ({"public": True}, "Add --output hf://"),
    ({"public": True, "output": "s3://bucket/{model}"}, "Add --output hf://"),
    ({"scorer": "auto_quantize"}, "Add --bits or --max-kl"),
    ({"column": "prompt"}, "Name the data with --calibration"),
]


@pytest.mark.parametrize(("options", "fix"), MISTAKES)
def test_an_option_that_would_do_nothing_is_refused_unless_it_is_shared(
    resolve, watch, options, fix
):
    def refusal(**given):
        with pytest.raises(Refusal) as refused:
            resolve(**given)
        return refused.value.fix

    watch("models: []")
    assert fix in refusal(**options)
    resolve(recorded=options, **options)

    watch(json.dumps({"models": [{"model": MODEL.name, "formats": "fp8", **options}]}))
    assert fix in refusal()
    watch(json.dumps({"models": [{"model": "org/*", "formats": "fp8", **options}]}))
    resolve()
    watch(json.dumps({"defaults": {"formats": "fp8", **options}, "models": [MODEL.name]}))
    resolve()
    assert fix in refusal(**options)


@pytest.mark.parametrize(
    "options",
    [
        {"exclude": ["lm_head", "embed_tokens", "*.mlp.*", "layers.[0,7]"]},
        {"layer": ["lm_head=fp8", "embed_tokens=none", "last:1=nvfp4"]},
        {"public": True, "output": "hf://me/model"},
        {"scorer": "auto_quantize", "bits": 10},
        {"scorer": "streamed", "public": False},
        {"column": "prompt", "evaluation": "org/text"},
    ],
)
def test_options_that_mean_what_they_say_are_accepted(resolve, folder, options):
    assert not assess(resolve(**options), folder).findings


def test_a_mixture_of_experts_need_not_have_shared_ones(resolve, tmp_path):
    pins = {"layer": ["shared_experts=fp8_block"], "engine": "vllm", "device": "cpu"}
    sparse = config_only(tmp_path, QWEN3_235B, num_hidden_layers=1, num_experts=8)
    (warning,) = assess(
        resolve_request(MODEL, "fp8", pins, None, lambda _: sparse), sparse
    ).findings
    assert (warning.severity, warning.subject) == ("warning", "--layer shared_experts=fp8_block")
    with pytest.raises(Refusal, match="matches no linear layer"):
        resolve(**pins)


@pytest.mark.parametrize(
    ("regex", "globs"),
    [
        (r"re:.*mlp\.gate$", "mlp.gate?"),
        (r"re:^model\.layers\.\d+\.mlp.*", "'model.layers.*.mlp'?"),
        (r"re:.*\.(q|k)_proj", "q_proj and k_proj, each"),
        (r"re:visual.*|lm_head", "visual and lm_head, each"),
        (r"re:layers\.\d{2}", None),
    ],
)
def test_a_simple_regular_expression_is_translated(resolve, regex, globs):
    assert (
        f"mean {globs}" in globs_instead_of(regex) if globs else "?" not in globs_instead_of(regex)
    )
    with pytest.raises(Refusal, match="not regular expressions"):
        resolve(layer=[f"{regex}=none"])


@pytest.mark.parametrize("option", ["--min-recovery", "--task", "--output", "--bits", "--gpu"])
def test_an_empty_value_is_refused_and_not_dropped(option, tmp_path):
    done = invoke("run", tmp_path, option, "")
    assert done.exit_code == 2 and f"{option} is empty" in done.stderr


def test_a_rotation_gets_an_engine_that_applies_it(resolve, folder):
    assert resolve().engine == ["transformers"]
    rotated = resolve(rotate=32)
    assert rotated.engine == ["vllm"] and "ignores a rotation" in rotated.engine_reason
    assert resolve(rotate=32, engine="transformers").engine == ["transformers"]

    with pytest.raises(Refusal, match="vllm refuses tensor parallelism") as refused:
        assess(resolve(rotate=32, tp=2), folder)
    assert "transformers" not in refused.value.fix
    with pytest.raises(Refusal, match=r"transformers is required to run.*--engine vllm"):
        assess(resolve(rotate=32, engine="transformers", require_ran=True), folder)


@pytest.mark.slow
@pytest.mark.usefixtures("light_run")
def test_a_recipe_with_an_unused_pattern_is_made_again(model, quick, text, tmp_path):
    asked = ["run", model, "--format", "fp8", *as_flags(quick), "--json"]
    assert invoke(*asked, "--exclude", "re:.*down_proj$").exit_code == 2
    (first,) = json_lines(invoke(*asked).stdout)
    checkpoint = Path(first["checkpoints"]["compressed-tensors"])
    recipe = yaml.safe_load((checkpoint / "recipe.yaml").read_text())
    recipe["options"]["exclude"] = ["re:.*down_proj$"]
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))

    remake = ["run", model, "--recipe", tmp_path, "--calibration", text, "--json"]
    (again,) = json_lines(invoke(*remake).stdout)

    weights = Path(again["checkpoints"]["compressed-tensors"], "model.safetensors")
    assert weights.read_bytes() == (checkpoint / weights.name).read_bytes()
    assert invoke(*remake, "--exclude", "dwon_proj").exit_code == 2
