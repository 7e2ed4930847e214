"""--ep, --context and --engine-arg reach the rules and the serve command, or are refused."""

import shlex

import pytest

from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.cli.remake import recipe_request
from quant_pipeline.errors import Refusal
from quant_pipeline.hub.fetch import ModelRef
from quant_pipeline.models.inventory import take_inventory
from quant_pipeline.planning.feasibility import select
from quant_pipeline.release.recipe_file import RecipeFile
from quant_pipeline.release.report.public import without_paths
from quant_pipeline.schema.request import parse_options
from quant_pipeline.serving.selection import serve_command
from quant_pipeline.stages.resolve import resolve_request
from quant_pipeline.watch.entries import Watchlist
from tests.preflight.rehearsal.helpers import LLAMA_8B, QWEN3_235B, config_only, request

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    sizes = {"num_hidden_layers": 2, "max_position_embeddings": 8192, "rope_scaling": YARN}
    return config_only(tmp_path_factory.mktemp("dense"), LLAMA_8B, **sizes)


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    """Its experts are 1,536 wide, as MiniMax-M2.5's are."""
    sizes = {"num_hidden_layers": 2, "num_experts": 24}
    return config_only(tmp_path_factory.mktemp("sparse"), QWEN3_235B, **sizes)


def resolve(folder, **given):
    model = ModelRef("org/model", "0" * 40)
    return resolve_request(model, "fp8", {"device": "cpu"} | given, None, lambda _: folder)


def test_whole_experts_fit_where_their_shards_do_not(sparse):
    def plan(**options):
        wanted = request("fp8_block", engine="vllm", **options)
        return select(wanted, read_config(sparse), take_inventory(sparse))

    with pytest.raises(Refusal, match=r"whole groups of 128.*Use --ep;"):
        plan(tp=8)
    assert plan(tp=8, ep=True).spec == plan().spec
    with pytest.raises(Refusal, match="24 experts do not divide among 16 ranks"):
        plan(tp=16, ep=True)


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        ("vllm", "--max-model-len 4096 --tensor-parallel-size 2 --enable-expert-parallel"),
        ("sglang", "--tp-size 2 --ep-size 2 --context-length 4096"),
        ("trtllm", "--tp_size 2 --ep_size 2 --max_seq_len 4096"),
    ],
)
def test_the_command_serves_the_deployment(engine, flags, sparse, dense):
    more = [f"{engine}:--mine 1", "transformers:--theirs"]
    options = parse_options({"tp": 2, "ep": True, "context": 4096, "engine_arg": more})
    command = serve_command(engine, sparse, options)
    assert flags in command and command.endswith("--mine 1") and "theirs" not in command
    assert not any(word in serve_command(engine, dense, options) for word in ("-ep", "-expert"))


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        (["--reasoning-parser qwen3"], ["--reasoning-parser", "qwen3"]),
        (["--reasoning-parser", "qwen3"], ["--reasoning-parser", "qwen3"]),
        (["vLLM: --a=b --c"], ["--a=b", "--c"]),
        (['--a {"b": {"c": 1}} --d={"e":"f"}'], ["--a", '{"b": {"c": 1}}', '--d={"e":"f"}']),
        (["""--a '{"b": {"c": 1}}' --d"""], ["--a", '{"b": {"c": 1}}', "--d"]),
        (["--a", '{"b": "c"}'], ["--a", '{"b": "c"}']),
        (["--a '$(reboot); x'"], ["--a", "$(reboot); x"]),
    ],
)
def test_arguments_arrive_as_they_were_meant(typed, words, dense):
    command = serve_command("vllm", dense, resolve(dense, engine="vllm", engine_arg=typed))
    assert shlex.split(command)[-len(words) :] == words


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"ep": True, "tp": 2}, "no routed experts"),
        ({"context": 32_769}, "this model's 32,768 tokens"),
        ({"context": 100}, "greater than or equal to 512"),
        ({"engine_arg": "--x"}, "Add --engine vllm"),
        ({"engine_arg": "--x", "engine": "vllm,sglang"}, "as in 'vllm:--x'"),
        ({"engine_arg": "sglang:--x", "engine": "vllm"}, "is for sglang"),
        ({"engine_arg": "--x --tp_size=2", "engine": "trtllm"}, "Use --tp."),
        ({"engine_arg": "--tensor-parallel 2", "engine": "vllm"}, "Use --tp."),
        ({"engine_arg": "seed 1", "engine": "vllm"}, "not a flag"),
        ({"engine_arg": "--seed 1", "engine": "vllm", "context": 10**8}, "is longer than"),
        ({"engine_arg": "--port 1", "engine": "vllm"}, "when you serve"),
        ({"engine_arg": "--x 'a", "engine": "vllm"}, "unclosed quote"),
        ({"engine_arg": "--api-key hunter2 '", "engine": "vllm"}, "holds a key"),
    ],
)
def test_a_mistake_is_refused(given, said, dense):
    with pytest.raises(Refusal, match=said) as refusal:
        resolve(dense, **given)
    assert "hunter2" not in str(refusal.value)


def test_what_is_no_mistake_is_accepted(dense, sparse):
    assert resolve(dense, context=32_768).deployment.context == 32_768
    assert resolve(sparse, engine="vllm", tp=2, ep=True).deployment.ep
    with pytest.raises(Refusal, match="Add --tp"):
        resolve(sparse, ep=True)


def test_a_recipe_cannot_grant_arguments(tmp_path):
    options = {"engine_arg": ["--worker-cls evil.Worker"]}
    recipe = RecipeFile.model_construct(options=options)
    with pytest.raises(Refusal, match=r"evil\.Worker.*Give it again"):
        recipe_request(recipe, tmp_path, None, {}, Watchlist())


def test_a_release_shows_no_path():
    typed = """--a /home/me/t --b=./x/y --c '{"model": "s3://b/d", "n": 1}' --d org/name --e ~/f"""
    shown = """--a PATH --b=PATH --c '{"model": "PATH", "n": 1}' --d org/name --e PATH"""
    assert without_paths(typed) == shown
