"""SGLang's own loader judges exports of today's large releases, and agrees with our rules."""

import json
import math
import struct
from functools import cache

import pytest
import torch

from quant_pipeline.api import check
from quant_pipeline.calibration.codes import Codes
from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.engines.contract import COMPRESSED_TENSORS, MODELOPT
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import FORMATS
from quant_pipeline.loadtest.on_loader import try_loader
from quant_pipeline.models.inventory import take_inventory
from quant_pipeline.models.twin_sizes import VOCABULARY
from quant_pipeline.planning.feasibility import select
from quant_pipeline.preflight.rehearsal.rehearse import rehearse
from quant_pipeline.schema.findings import Served, passed
from quant_pipeline.schema.request import Request
from quant_pipeline.serving.launcher import configured_launchers, find_installation
from tests.conformance.emulation import drop
from tests.conformance.released_models import CONFIGS, build_released_model
from tests.conformance.sglang_loader import ENVIRONMENT, quick_loader
from tests.loadtest.exports import make_export
from tests.pairs import FULL_MATRIX, in_full_matrix
from tests.preflight.rehearsal.model_types import shared_types
from tests.preflight.rehearsal.sglang_types import published_model

pytestmark = pytest.mark.slow

ONLY_EXPERTS = ["*=none", "experts=w4a8"]
REFUSED = {
    ("qwen3_5", "w4a8"): "No layer|none of the decoder",
    ("glm4_moe", "w4a8"): "shared experts",
    ("glm4_moe", "mxfp4"): "mxfp4 experts",
}
# In CI each format is loaded as on one GPU. On an H100, nvfp4 takes ModelOpt's layout.
ON_HOPPER = ("fp8", "fp8_block", "int4_awq", "w4a8")
ATTENTION = "model.layers.0.self_attn"


@pytest.fixture(scope="module")
def sglang():
    if not (ENVIRONMENT / "bin/python").exists():
        pytest.skip("SGLang is not installed: run `make conformance`")
    with quick_loader():
        yield find_installation("sglang", configured_launchers({})["sglang"])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return cache(
        lambda model, **config: build_released_model(
            model, tmp_path_factory.mktemp(model), **config
        )
    )


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """An export for SGLang, in the layout that a run would choose unless one is given."""

    @cache
    def export(folder, format, *layer, layout=None, engine="sglang", tp=2, **options):
        options |= {"engine": [engine], "tp": tp, "layer": list(layer)}
        request = Request(model="m", revision="r", format=format, **options)
        chosen = select(request, read_config(folder), take_inventory(folder)).layouts[engine]
        tokens = torch.randint(VOCABULARY, (6, 32), generator=torch.Generator().manual_seed(0))
        out = tmp_path_factory.mktemp(format)
        return make_export(folder, out, format, layout or chosen, tokens, **options)

    return export


def judge(sglang, export, **options):
    """The loader's findings. Our rules must come to the same verdict."""
    request = export.request.model_copy(update=options)
    outcome = try_loader(sglang, request, export.checkpoint, export.checkpoint.parent)
    assert outcome.facts["verdict"] == ("failed" if outcome.findings else "loaded"), outcome
    # Only the source tells the rules that a norm is missing.
    original = None if outcome.passed else export.source
    by_rules = check(export.checkpoint, ["sglang"], source=original, tp=request.tp, gpu=request.gpu)
    assert passed(by_rules) == outcome.passed, (by_rules, outcome.findings)
    return outcome.findings


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("model", CONFIGS)
def test_every_format_loads_or_is_refused(sglang, source, exported, model, format):
    gpu = None if FULL_MATRIX else "h100" if format in ON_HOPPER else "b200"
    layer = ONLY_EXPERTS if format == "w4a8" else []
    if reason := REFUSED.get((model, format)):
        with pytest.raises(Refusal, match=reason):
            exported(source(model), format, *layer, gpu=gpu)
    else:
        assert not judge(sglang, exported(source(model), format, *layer, gpu=gpu))


@pytest.mark.parametrize(
    ("model", "gpu", "layer"),
    [
        ("qwen3_5", "b200", "attention=fp8"),
        ("qwen3_5_moe", "h100", "shared_experts=fp8"),
        ("glm4_moe", "b200", "attention=fp8"),
        ("deepseek_v3", "b200", "shared_experts=fp8"),
        # SGLang would apply the plain names of this layer's projections to every layer.
        ("deepseek_v3", "h100", "first:1=none"),
        *in_full_matrix(*((model, "h100", "attention=fp8") for model in CONFIGS)),
    ],
)
def test_a_mix_loads(sglang, source, exported, model, gpu, layer):
    export = exported(source(model), "nvfp4", layer, gpu=gpu)
    assert export.layout == (MODELOPT if gpu == "h100" else COMPRESSED_TENSORS)
    assert not judge(sglang, export)


@pytest.mark.parametrize(
    ("model", "format", "gpu", "layer"),
    [
        ("glm4_moe", "nvfp4", "b200", "mtp=fp8_dynamic"),
        *in_full_matrix(
            ("glm4_moe", "nvfp4", "h100", "mtp=fp8"),
            ("deepseek_v3", "fp8_block", "h100", "mtp=fp8_block"),
            ("deepseek_v3", "nvfp4", "h100", "mtp=fp8"),
            ("qwen3_5", "fp8", "h100", "mtp=fp8"),
            ("qwen3_5_moe", "nvfp4", "b200", "mtp.experts=nvfp4"),
            ("qwen3_5_moe", "nvfp4", "h100", "mtp=fp8"),
        ),
    ],
)
def test_a_quantized_mtp_layer_loads(sglang, source, exported, model, format, gpu, layer):
    export = exported(source(model), format, layer, gpu=gpu)
    assert Codes(export.codes).mtp() and not judge(sglang, export)


def test_int4_experts_load_in_a_mix_only_with_their_format_at_the_top(
    sglang, source, exported, tmp_path
):
    def edit(config):
        config["quantization_config"]["format"] = "mixed-precision"

    export = exported(source("qwen3_5_moe"), "int4_awq", "attention=fp8", gpu="h100")
    assert not judge(sglang, export, tp=1)
    assert judge(sglang, export.damaged(tmp_path / "x", config=edit), tp=1)


@pytest.mark.parametrize(
    ("model_type", "format", "gpu", "layer"),
    [
        ("deepseek_v4", "nvfp4", "h100", "attention=fp8"),
        ("glm4v_moe", "nvfp4", "h100", "last:1=none"),
        *in_full_matrix(
            ("deepseek_v4", "nvfp4", "b200", "attention=fp8_dynamic"),
            ("hy_v3", "nvfp4", "b200", "attention=none"),
            ("qwen3_vl_moe", "nvfp4", "h100", "attention=none"),
            *(
                (model_type, "nvfp4", "h100", "last:1=none")
                for model_type in ("gemma4", "mistral3", "qwen3_next", "qwen3_vl")
            ),
        ),
    ],
)
def test_layers_are_listed_under_the_names_that_the_class_builds(
    sglang, exported, model_type, format, gpu, layer, tmp_path
):
    folder = published_model(model_type, tmp_path, shared_types())
    assert not judge(sglang, exported(folder, format, layer, gpu=gpu, tp=1))


def rename(old, new):
    def edit(tensors):
        tensors[new] = tensors.pop(old)

    return {"tensors": edit}


def exclude(pattern):
    return {"config": lambda config: config["quantization_config"]["ignore"].append(pattern)}


def forget(part):
    def edit(config):
        listed = config["quantization_config"]["ignore"]
        listed[:] = [pattern for pattern in listed if part not in pattern]

    return {"config": edit}


def change(name, how):
    return {"tensors": lambda tensors: tensors.update({name: how(tensors[name])})}


FAULTS = {
    "dropped tensor": ({"tensors": drop("model.layers.0.input_layernorm")}, "input_layernorm"),
    "dropped expert": ({"tensors": drop("model.layers.1.mlp.experts.2")}, "25% of"),
    "misnamed scale": (
        rename(f"{ATTENTION}.o_proj.weight_scale", f"{ATTENTION}.o_proj.scale"),
        "o_proj.weight_scale unfilled",
    ),
    "quantized but excluded": (exclude(f"{ATTENTION}.o_proj"), "o_proj"),
    "MTP layer not excluded": (forget("decoder"), "MTP layer"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught(sglang, source, exported, fault, tmp_path):
    edits, message = FAULTS[fault]
    export = exported(source("deepseek_v3"), "fp8", gpu="h100").damaged(tmp_path / "x", **edits)
    assert message in judge(sglang, export, tp=1)[0].message


@pytest.mark.parametrize(
    ("shape", "factor", "loads"), [((), 1, True), ((1,), 1, False), ((), 1.01, False)]
)
def test_latent_attention_keeps_one_scale_without_axes(
    sglang, source, exported, shape, factor, loads, tmp_path
):
    """Other tools quantize the two projections that a run for SGLang leaves alone."""

    def edit(tensors):
        for name in [name for name in tensors if "_a_proj" in name and name.endswith("_scale")]:
            tensors[name] = tensors[name].reshape(shape) * (factor if "kv_a" in name else 1)

    def exclude_mtp(config):
        config["quantization_config"]["ignore"].append(r"re:model\.decoder\.")

    export = exported(source("deepseek_v3"), "fp8", engine="vllm", gpu="h100")
    assert bool(judge(sglang, export.damaged(tmp_path / "x", edit, exclude_mtp), tp=1)) != loads


def test_values_are_compared_with_our_reader(sglang, source, exported, tmp_path):
    edit = change(f"{ATTENTION}.k_proj.weight_global_scale", lambda scale: scale / 2)
    export = exported(source("glm4_moe"), "nvfp4", gpu="b200").damaged(tmp_path / "x", **edit)
    (finding,) = judge(sglang, export, tp=1)
    assert (finding.rule, finding.subject) == ("packed-values", f"{ATTENTION}.k_proj")


@pytest.mark.parametrize(
    ("model", "format", "layer", "layout"),
    [
        ("glm4_moe", "fp8_dynamic", "shared_experts=none", None),
        ("deepseek_v3", "nvfp4", "mlp=nvfp4", MODELOPT),
    ],
)
def test_what_is_refused_does_fail(sglang, source, exported, model, format, layer, layout):
    """These are written for vLLM, as a run for SGLang refuses the first and changes the second."""
    export = exported(source(model), format, layer, layout=layout, engine="vllm", gpu="b200")
    assert judge(sglang, export, tp=1)


@pytest.mark.parametrize("layout", in_full_matrix(None, COMPRESSED_TENSORS))
def test_deepseek_fuses_its_shared_expert_only_beside_256_others(sglang, source, exported, layout):
    folder = source("deepseek_v3", n_routed_experts=256, moe_intermediate_size=64)
    export = exported(folder, "nvfp4", "shared_experts=fp8", layout=layout, tp=1, gpu="b200")
    assert bool(judge(sglang, export)) == (export.layout == COMPRESSED_TENSORS) == bool(layout)


@pytest.mark.parametrize(
    "model", ["deepseek_v3", "qwen3_5_moe", *in_full_matrix("qwen3_5", "glm4_moe")]
)
def test_the_rehearsal_loads_the_twin_on_two_ranks(sglang, source, model, tmp_path):
    options = {"engine": ["sglang"], "tp": 2, "method": "rtn", "gpu": "b200"}
    request = Request(model="m", revision="r", format="nvfp4", **options)
    outcome = rehearse(request, source(model), tmp_path, "cpu", configured_launchers({}))
    assert outcome.passed, outcome.findings
    assert outcome.facts["engines"]["sglang"]["verdict"] == "loaded", outcome


def test_check_deep_gives_the_verdict(sglang, source, exported):
    export = exported(source("glm4_moe"), "fp8", gpu="h100")
    findings = check(export.checkpoint, ["sglang"], tp=2, gpu="h100", deep=True)
    assert [finding.verdict for finding in findings if isinstance(finding, Served)] == ["loaded"]


def write_sparse_llama(folder, layers, width):
    """An FP8 checkpoint whose weights are holes in its files, which take no room on the disk."""
    square, norm = ("F8_E4M3", [width, width], 1), ("BF16", [width], 2)
    parts = [f"self_attn.{x}_proj" for x in "qkvo"] + [
        f"mlp.{x}_proj" for x in ("gate", "up", "down")
    ]
    layer = {f"{name}.weight": norm for name in ("input_layernorm", "post_attention_layernorm")}
    layer |= {f"{name}.weight": square for name in parts}
    layer |= {f"{name}.weight_scale": ("F32", [width, 1], 4) for name in parts}
    files = [
        {f"model.layers.{i}.{name}": kind for name, kind in layer.items()} for i in range(layers)
    ]
    files.append(
        {"model.embed_tokens.weight": ("BF16", [VOCABULARY, width], 2), "model.norm.weight": norm}
    )
    for number, tensors in enumerate(files):
        header, end = {}, 0
        for name, (dtype, shape, size) in tensors.items():
            offsets = [end, end := end + size * math.prod(shape)]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        text = json.dumps(header).ljust(4088).encode()
        with (folder / f"{number}.safetensors").open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            file.truncate(8 + len(text) + end)


def test_an_export_far_larger_than_memory_is_loaded(sglang, source, exported, tmp_path):
    """It has 120 GB of weights."""
    small = read_config(exported(source("glm4_moe"), "fp8_dynamic", gpu="b200").checkpoint)
    sizes = dict.fromkeys(("hidden_size", "intermediate_size"), 16384)
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
    config |= sizes | {"num_hidden_layers": 64, "num_attention_heads": 128}
    config |= {"vocab_size": VOCABULARY, "tie_word_embeddings": True}
    config["quantization_config"] = small["quantization_config"] | {"ignore": ["lm_head"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    write_sparse_llama(tmp_path, 64, 16384)
    options = Request(model="m", revision="r", format="fp8_dynamic", gpu="b200")
    outcome = try_loader(sglang, options, tmp_path, tmp_path, decodable=False)
    assert outcome.facts["verdict"] == "loaded", outcome.findings
