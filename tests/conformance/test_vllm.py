"""Our rules against vLLM's own parser and loader: they accept and reject the same files."""

import json
import re
from itertools import product

import pytest
import torch

from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.engines.contract import COMPRESSED_TENSORS, MODELOPT, Serves, scheme_in
from quant_pipeline.engines.engine import CONTRACTS
from quant_pipeline.engines.model_classes import vllm_class
from quant_pipeline.formats import FORMATS
from quant_pipeline.inspector.checkpoint import check_checkpoint
from quant_pipeline.serving.logs import EngineFailure, explain_failure, find_misreadings
from tests.loadtest.conftest import exported  # noqa: F401
from tests.pairs import pairs

pytestmark = pytest.mark.slow
LAYOUTS = (COMPRESSED_TENSORS, MODELOPT)
DOWN, KEY = "model.layers.0.mlp.down_proj", "model.layers.0.self_attn.k_proj"


@pytest.fixture
def export_for_vllm(exported):  # noqa: F811
    return lambda *case, **options: exported(*case, engines="vllm", **options)


def our_errors(export, tp=1):
    findings = check_checkpoint(str(export.checkpoint), ["vllm"], tp=tp)
    return {finding.rule for finding in findings if finding.severity == "error"}


def assert_both_accept(vllm, export, **options):
    reply = vllm(export, **options)
    assert reply["error"] is None, reply["error"]
    assert not find_misreadings("vllm", reply["log"])
    assert not our_errors(export, **options)
    # A layer that vLLM built unquantized would take 8-bit codes for weights, in silence.
    plan = json.loads((export.codes / "codes.json").read_text())["plan"]
    planned = {fused(name) for name, format in plan.items() if format != "source"}
    assert {fused(name) for name in reply["quantized"] if not name.endswith(".attn")} == planned
    # The table is read from syntax trees, and here the class was really built.
    built = vllm_class(read_config(export.checkpoint))
    paths = {re.sub(r".*?layers\.\d+\.|(?<=experts)\..*", "", name) for name in reply["quantized"]}
    assert built.unread or paths - {"self_attn.attn"} <= {*built.quantizable}


def fused(name):
    """A linear's layer and its fused module, under our names and vLLM's alike."""
    layer, module = re.search(r"layers\.(\d+)\.(.*)", name).groups()
    if ".experts" in module:
        return layer, "experts"
    for members, whole in {
        r"[qkv]_proj": "qkv_proj",
        r"(gate|up)_proj": "gate_up_proj",
        r"in_proj_(qkv|z)": "in_proj_qkvz",
        r"in_proj_[ab]": "in_proj_ba",
    }.items():
        module = re.sub(rf"\b{members}$", whole, module)
    return layer, module


@pytest.mark.parametrize(
    ("stored_as", "architecture"),
    pairs([*product(FORMATS, LAYOUTS)], ["llama", "qwen3_moe", "qwen3_5"]),
    ids=str,
)
def test_every_format_and_layout(vllm, export_for_vllm, stored_as, architecture):
    format, layout = stored_as
    export = export_for_vllm(format, architecture, layout=layout)
    if (architecture, layout) == ("qwen3_moe", MODELOPT) and format.startswith("fp8_"):
        assert vllm(export)["error"]
        assert our_errors(export) == {"engine-architecture"}
    elif isinstance(CONTRACTS["vllm"].support(layout, scheme_in(layout, FORMATS[format])), Serves):
        assert_both_accept(vllm, export)
    else:
        failure = EngineFailure("it did not load", vllm(export)["error"])
        assert explain_failure("vllm", failure).rule == "engine-format"
        assert "engine-format" in our_errors(export)


MIXES = [
    *((COMPRESSED_TENSORS, name, format.wider) for name, format in FORMATS.items()),
    (MODELOPT, "nvfp4", "fp8"),
    (MODELOPT, "fp8", "source"),
]


@pytest.mark.parametrize(
    ("mix", "architecture"), pairs(MIXES, ["qwen3_moe", "qwen3_5_multimodal", "llama"]), ids=str
)
def test_mixed_plans(vllm, export_for_vllm, mix, architecture):
    layout, format, wider = mix
    assert_both_accept(vllm, export_for_vllm(format, architecture, layout=layout, wider=wider))


@pytest.mark.parametrize(
    ("architecture", "layout"), pairs(["qwen2", "qwen3", "mixtral", "gemma3"], LAYOUTS)
)
def test_other_architectures(vllm, export_for_vllm, architecture, layout):
    assert_both_accept(vllm, export_for_vllm("nvfp4", architecture, layout=layout))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_cache_scales(vllm, export_for_vllm, layout):
    assert_both_accept(vllm, export_for_vllm("fp8", layout=layout, kv_cache="fp8"))


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "int4_awq"])
def test_rotations(vllm, export_for_vllm, format):
    assert_both_accept(vllm, export_for_vllm(format, "qwen3", rotate=32))


def test_parallel_sizes(vllm, export_for_vllm):
    assert_both_accept(vllm, export_for_vllm("int4_awq", tp=2), tp=2)
    straddling = export_for_vllm("int4_awq")
    assert vllm(straddling, tp=2)["error"]
    assert "shard-groups" in our_errors(straddling, tp=2)


def drop(pattern):
    def edit(tensors):
        for name in [name for name in tensors if re.fullmatch(pattern, name)]:
            del tensors[name]

    return {"tensors": edit}


def change(name, function):
    return {"tensors": lambda tensors: tensors.update({name: function(tensors.get(name))})}


def exclude(name):
    return {"config": lambda config: config["quantization_config"]["ignore"].append(name)}


def drift(tensors):
    for name in [*tensors]:
        tensors[name.replace("model.layers.", "model.language_model.layers.")] = tensors.pop(name)


def part_global_scales(tensors):
    tensors.get(f"{KEY}.weight_scale_2", tensors.get(f"{KEY}.weight_global_scale")).mul_(4)


# Each fault, the rule that catches it, and what vLLM does in each of LAYOUTS. Our rules are
# stricter than vLLM only where it would serve other numbers than were measured.
REJECTS, WARNS, SILENT = "rejects", "warns", "silent"
SCALE = f"{DOWN}.weight_scale"
FAULTS = {
    "missing weight": (drop("model.norm.weight"), "weights-kept", REJECTS, REJECTS),
    "missing scale": (drop(SCALE), "tensors-match-scheme", REJECTS, REJECTS),
    "stray tensor": (
        change(f"{DOWN}.amax", lambda _: torch.ones(1)),
        *("tensors-match-scheme", REJECTS, REJECTS),
    ),
    "misshapen scale": (
        change(SCALE, lambda scale: scale[:, :1].contiguous()),
        *("tensors-match-scheme", REJECTS, REJECTS),
    ),
    "NaN scale": (
        change(SCALE, lambda scale: torch.full_like(scale, torch.nan)),
        *("scales-finite", SILENT, REJECTS),
    ),
    "drifted names": ({"tensors": drift}, "tensor-names", REJECTS, REJECTS),
    "quantized but excluded": (exclude(DOWN), "exclusions-match", REJECTS, REJECTS),
    "one fused member excluded": (exclude(KEY), "exclusions-match", REJECTS, REJECTS),
    "global scales differ": ({"tensors": part_global_scales}, "fused-agree", WARNS, WARNS),
    "one layer's cache scales lost": (
        drop(r".*\.0\..*[kv]_scale"),
        "scales-consumed",
        SILENT,
        WARNS,
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_planted_faults(vllm, export_for_vllm, layout, fault, tmp_path):
    edits, rule, *reactions = FAULTS[fault]
    healthy = export_for_vllm("nvfp4", layout=layout, kv_cache="fp8")
    export = healthy.damaged(tmp_path / "x", **edits)
    # vLLM goes by config.json, and an edit there alone would only set the two configs at odds.
    (export.checkpoint / "hf_quant_config.json").unlink(missing_ok=True)
    reply = vllm(export)
    warned = find_misreadings("vllm", reply["log"])
    reaction = REJECTS if reply["error"] else WARNS if warned else SILENT
    assert reaction == reactions[LAYOUTS.index(layout)], reply
    assert rule in our_errors(export)
