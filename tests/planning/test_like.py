"""`--like`, on configs in the shapes that NVIDIA, Red Hat and the models' makers publish."""

import json
import re
import shlex
from pathlib import Path

import pytest
import yaml

from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.errors import Refusal
from quant_pipeline.hub.fetch import ModelRef
from quant_pipeline.models.inventory import take_inventory
from quant_pipeline.planning.feasibility import assess, select
from quant_pipeline.preflight.estimates import estimate
from quant_pipeline.schema.request import Options
from quant_pipeline.stages.resolve import read_like, resolve_request
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.releases import Pointer, current
from quant_pipeline.watch.targets import Target, is_published
from quant_pipeline.watch.watchlist import load_watchlist
from tests.assets.helpers import invoke, json_lines
from tests.mock_hub import hub as hub
from tests.preflight.rehearsal.helpers import LLAMA_8B, config_only, request, text_file
from tests.released_models import BLOCK_FP8
from tests.tiny_models import build_tiny_model

MOE = LLAMA_8B | {
    "model_type": "glm4_moe",
    "num_hidden_layers": 12,
    "first_k_dense_replace": 2,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "moe_intermediate_size": 1024,
}
LAYERS = [f"model.layers.{index}" for index in range(12)]
FLOAT4 = {"num_bits": 4, "type": "float", "group_size": 16, "strategy": "tensor_group"}
NVFP4 = {"format": "nvfp4-pack-quantized", "weights": FLOAT4, "input_activations": FLOAT4}
FLOAT8 = {"num_bits": 8, "type": "float"}
BLOCKS = {
    "format": "float-quantized",
    "weights": FLOAT8 | {"strategy": "block", "block_structure": [128, 128]},
    "input_activations": FLOAT8 | {"strategy": "group", "group_size": 128, "dynamic": True},
}
INT4 = {"format": "pack-quantized", "weights": {"num_bits": 4, "type": "int", "group_size": 32}}
EXPERTS_ONLY = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.\w+_proj"]


def modelopt(algorithm, **keys):
    return {"hf_quant_config.json": {"quantization": {"quant_algo": algorithm, **keys}}}


def mixed(formats, **keys):
    layers = {name: {"quant_algo": algorithm} for name, algorithm in formats.items()}
    return modelopt("MIXED_PRECISION", quantized_layers=layers, **keys)


def compressed(*groups, **keys):
    numbered = {f"group_{index}": group for index, group in enumerate(groups)}
    return {"inline": {"quant_method": "compressed-tensors", "config_groups": numbered, **keys}}


def files_of(published, config=MOE):
    files = dict(published)
    return {"config.json": config | {"quantization_config": files.pop("inline", None)}} | files


def publish(folder, published, config=MOE):
    folder.mkdir()
    for name, contents in files_of(published, config).items():
        (folder / name).write_text(json.dumps(contents))
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return config_only(tmp_path_factory.mktemp("model"), MOE)


def resolved(model, like, format=None, **options):
    format = format or read_like(Options(like=str(like)), model).format
    given = {"like": str(like), "engine": "vllm", "device": "cpu"} | options
    return resolve_request(ModelRef(str(model), "0"), format, given, None, lambda _: model)


# Each has its files, its options, and its formats by the first pattern that matches a layer's name.
RELEASES = {
    "ModelOpt's globs": (
        modelopt(
            "NVFP4",
            kv_cache_quant_algo="FP8",
            exclude_modules=[
                *("lm_head", "model.layers.0*", "model.layers.1.*", "model.layers.12*"),
                *(f"{at}.{part}*" for at in LAYERS for part in ("self_attn", "mlp.shared_experts")),
            ],
        ),
        "--format nvfp4 --layer attention=none --layer shared_experts=none --layer first:2=none "
        "--kv-cache fp8",
        {r"\.experts\.": "nvfp4"},
    ),
    "a router's name, which starts another's": (
        modelopt("FP8", exclude_modules=["lm_head", *(f"{at}.mlp.gate" for at in LAYERS)]),
        "--format fp8",
        {"layers": "fp8"},
    ),
    "no exclusion list": (modelopt("FP8"), "--format fp8", {"layers": "fp8"}),
    "a mix with a head": (
        mixed(
            {f"{at}.mlp.experts": "W4A16_NVFP4" for at in LAYERS}
            | {f"{at}.self_attn.{x}_proj": "FP8" for at in LAYERS for x in "qkvo"}
            | {"lm_head": "W4A16_NVFP4"}
        ),
        "--format nvfp4a16 --layer attention=fp8 --layer shared_experts=none "
        "--layer mlp.up_proj=none --layer mlp.down_proj=none --layer mlp.gate_proj=none "
        "--layer lm_head=nvfp4a16",
        {r"\.experts\.|lm_head": "nvfp4a16", "self_attn": "fp8"},
    ),
    "single layers, and fused names": (
        modelopt(
            "NVFP4",
            exclude_modules=["lm_head", *(f"{LAYERS[i]}.self_attn.qkv_proj" for i in (1, 4, 10))],
        ),
        None,
        {r"\.(1|4|10)\.self_attn\.[qkv]_": None, "layers": "nvfp4"},
    ),
    "Red Hat's regular expressions": (
        compressed(
            BLOCKS | {"targets": [r"re:.*self_attn\..*"]},
            NVFP4 | {"targets": [r"re:.*mlp\..*"]},
            ignore=["lm_head", "re:.*mlp.gate$", "re:model.layers.11.*"],
            kv_cache_scheme=FLOAT8,
        ),
        None,
        {r"layers\.11\.": None, "self_attn": "fp8_block", "mlp": "nvfp4"},
    ),
    "Kimi's int4 experts": (
        compressed(INT4 | {"targets": ["Linear"]}, ignore=EXPERTS_ONLY),
        None,
        {r"\.experts\.": "int4_awq"},
    ),
    "block FP8, whose index shows more than its list": (
        {
            "inline": BLOCK_FP8 | {"fmt": "float8_e4m3fn", "modules_to_not_convert": ["gate"]},
            "model.safetensors.index.json": {
                "weight_map": {
                    f"{at}.self_attn.o_proj.weight": "absent.safetensors" for at in LAYERS
                }
            },
        },
        "--format fp8_block --layer o_proj=none",
        {"o_proj": None, "layers": "fp8_block"},
    ),
    "ModelOpt's keys beside the source's method": (
        {
            "inline": BLOCK_FP8
            | mixed({f"{at}.mlp.experts": "NVFP4" for at in LAYERS})["hf_quant_config.json"][
                "quantization"
            ]
        },
        None,
        {r"\.experts\.": "nvfp4"},
    ),
}


@pytest.mark.parametrize("name", RELEASES)
def test_every_layer_gets_the_published_format(model, tmp_path, name):
    published, options, formats = RELEASES[name]
    wanted = resolved(model, publish(tmp_path / "like", published))
    inventory = take_inventory(model)
    selection = select(wanted, read_config(model), inventory)
    plan = selection.spec.plan() | {"lm_head": selection.spec.head}
    for linear in (*inventory.linears.values(), inventory.head):
        expected = next((formats[key] for key in formats if re.search(key, linear.name)), None)
        assert plan.get(linear.name) == (None if linear.kept else expected), linear.name
    assert wanted.spelled_out == (options or wanted.spelled_out)
    assert not selection.warnings and not wanted.like_notes


def test_typed_options_win(model, tmp_path):
    like = publish(tmp_path / "like", RELEASES["ModelOpt's globs"][0])
    wanted = resolved(model, like, "mxfp4", layer=["o_proj=fp8"], kv_cache="none")
    spec = select(wanted, read_config(model), take_inventory(model)).spec
    kinds = {(name.rpartition(".")[2], format) for name, format in spec.plan().items()}
    assert kinds == {("o_proj", "fp8"), *((f"{x}_proj", "mxfp4") for x in ("gate", "up", "down"))}
    assert not spec.kv_cache


def test_roles_carry_over_to_another_model_and_numbers_do_not(tmp_path):
    deeper = config_only(tmp_path / "deeper", MOE, num_hidden_layers=14)
    like = publish(tmp_path / "roles", RELEASES["ModelOpt's globs"][0])
    spec = select(resolved(deeper, like), read_config(deeper), take_inventory(deeper)).spec
    assert all(".experts." in name for name in spec.linears) and ".13." in spec.linears[-1]
    with pytest.raises(Refusal, match="another shape"):
        resolved(
            deeper, publish(tmp_path / "numbers", RELEASES["single layers, and fused names"][0])
        )


def test_what_no_option_gives_is_replaced_with_a_warning(model, tmp_path):
    half_fused = ["lm_head", *(f"{at}.self_attn.k_proj" for at in LAYERS)]
    published = modelopt("NVFP4_AWQ", kv_cache_quant_algo="NVFP4", exclude_modules=half_fused)
    wanted = resolved(model, publish(tmp_path / "like", published))
    said = " ".join(x.message for x in assess(wanted, model).findings if x.subject == "--like")
    for part in ("NVFP4_AWQ layers, so they get the nearest, nvfp4.", "q_proj", "cache is nvfp4"):
        assert part in said


@pytest.mark.parametrize(
    ("published", "cause"),
    [
        ({}, "not quantized"),
        ({"inline": {"quant_method": "bitsandbytes"}}, "quantized by bitsandbytes"),
        (modelopt("W8A8_SQ_PER_CHANNEL"), "layers in W8A8_SQ_PER_CHANNEL"),
        (modelopt("FP8", exclude_modules="lm_head"), "malformed"),
        (modelopt("NVFP4", group_size=float("inf")), "malformed"),
        (compressed(NVFP4 | {"targets": ["re:("]}), "malformed"),
        (mixed({"blocks.0.attention": "FP8"}), "quantizes none"),
    ],
)
def test_an_unusable_checkpoint_is_refused(model, tmp_path, published, cause):
    with pytest.raises(Refusal, match=f"--like .*{cause}"):
        resolved(model, publish(tmp_path / "like", published))


def test_another_model_that_needs_its_own_code_is_refused(model, tmp_path):
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}}
    with pytest.raises(Refusal, match="layers can't be listed"):
        resolved(model, publish(tmp_path / "like", modelopt("FP8"), own))


def test_only_configs_are_downloaded(model, hub):
    files = files_of(RELEASES["ModelOpt's globs"][0])
    contents = {name: json.dumps(value).encode() for name, value in files.items()}
    hub.commit("org/quantized", contents | {"model.safetensors": b"0", "tokenizer.json": b"{}"})
    assert resolved(model, "org/quantized").spelled_out == RELEASES["ModelOpt's globs"][1]
    assert {url.rpartition("/")[2] for url in hub.requests if "/resolve/" in url} == files.keys()


def test_a_quantized_source_has_its_own_size_from_its_config(model, tmp_path):
    source = publish(tmp_path / "source", RELEASES["Kimi's int4 experts"][0])
    wanted = request(engine="vllm")
    plain, packed = (
        estimate(wanted, assess(wanted, x).facts).source_bytes for x in (model, source)
    )
    assert plain - packed == 10 * 8 * 3 * 4096 * 1024 * (16 - 4.5) / 8


@pytest.mark.usefixtures("light_run")
def test_a_watched_model_is_published_like_a_release_and_planned_from_its_recipe(
    tmp_path, monkeypatch
):
    source = build_tiny_model("llama", tmp_path / "model")
    published = modelopt("FP8", kv_cache_quant_algo="FP8", exclude_modules=["lm_head", "*.mlp.*"])
    publish(tmp_path / "secret-release", published, read_config(source))
    entry = {"model": "./model", "formats": ["fp8"], "like": "./secret-release", "method": "rtn"}
    entry |= {"calibration": text_file(tmp_path), "samples": 8, "length": 32, "engine": "vllm"}
    (tmp_path / "watch.yaml").write_text(yaml.dump({"models": [entry | {"accept_contract": True}]}))
    monkeypatch.setenv("QUANT_PIPELINE_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)

    done = invoke("run", source, "--json")
    (result,) = json_lines(done.stdout)
    assert result["status"] == "published", done.stderr
    release = current(Store(), str(source), "fp8")
    options = Options(**load_watchlist().entries[0].options)
    assert is_published(
        Pointer(release, release), Target(str(source), "fp8", "", release.content, options, "")
    )

    checkpoint = Path(result["checkpoints"]["compressed-tensors"])
    assert not [file for file in checkpoint.iterdir() if b"secret-release" in file.read_bytes()]
    (tmp_path / "watch.yaml").unlink()
    monkeypatch.setattr("quant_pipeline.preflight.needs.Needs.projection", lambda *_: None)
    # The recipe, and the release itself, each stand for the same options.
    like = ("--like", checkpoint, "--engine", "vllm", "--method", "rtn")
    for words in (("--recipe", checkpoint), (source, *like)):
        (plan,) = json_lines(invoke("plan", *words, "--json").stdout)
        expected = "--format fp8 --layer mlp=none --kv-cache fp8"
        assert (plan["status"], shlex.split(plan["options"])) == ("feasible", expected.split())
