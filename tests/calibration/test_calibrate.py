from dataclasses import replace

import pytest
import torch

from quant_pipeline.calibration import calibrate as driver
from quant_pipeline.calibration import codes as codes_file
from quant_pipeline.calibration.baselines import rtn_baseline
from quant_pipeline.calibration.calibrate import calibrate, refit
from quant_pipeline.calibration.codes import Codes
from quant_pipeline.calibration.passes import chunks, observed
from quant_pipeline.formats import FORMATS, SOURCE
from quant_pipeline.formats.folding import settled_fold
from quant_pipeline.runtime import memory
from quant_pipeline.runtime.driver import run_model
from quant_pipeline.runtime.evaluation import compare
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.schema.spec import QuantSpec
from tests.pairs import in_full_matrix
from tests.tiny_models import ARCHITECTURES, build_tiny_model

TOKENS, HELD_OUT = torch.randint(
    3, 300, (40, 64), generator=torch.Generator().manual_seed(0)
).split(24)
DEVICES = [
    "cpu",
    pytest.param(
        "cuda:0",
        marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")],
    ),
]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return StreamedModel(build_tiny_model("llama", tmp_path_factory.mktemp("llama")), "cpu")


def recipe_for(model, format="nvfp4", method="best", **options):
    known, rows = model.inventory.linears, FORMATS[format].weights.block[0] or 1
    left = {one.group for one in known.values() if one.kept or one.rows % rows}
    linears = tuple(name for name, one in known.items() if one.group not in left)
    options = {"fold": settled_fold(None, format)} | options
    return QuantSpec(format, method, linears, int4_group=32, **options)


def calibrated(model, out, *args, device="cpu", **options):
    outcome = calibrate(model.folder, TOKENS, recipe_for(model, *args, **options), out, device)
    assert outcome.passed, outcome.findings
    return Codes(out)


def kl(model, overlays):
    runs = (model.log_probabilities(run_model(model, HELD_OUT, one)) for one in (None, overlays))
    return compare(*runs, HELD_OUT).kl


def nearest_overlays(model, codes):
    formats = codes.spec.schemes(codes.plan)
    return lambda index: rtn_baseline(model.layer(index), formats, codes.facts(index)["input_peak"])


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format", FORMATS)
def test_best_beats_gptq_which_beats_nearest_rounding(llama, tmp_path, format, device):
    gptq, best = (
        calibrated(llama, tmp_path / m, format, m, device=device) for m in ("gptq", "best")
    )
    assert (
        kl(llama, best.overlay) < kl(llama, gptq.overlay) < kl(llama, nearest_overlays(llama, gptq))
    )


def test_a_router_that_casts_its_weight_does_not_hide_the_shared_expert(tmp_path):
    model = StreamedModel(build_tiny_model("deepseek_v3", tmp_path / "model"), "cpu")
    tokens = calibrated(model, tmp_path / "codes", "fp8").facts(model.inventory.layer_count - 1)[
        "tokens"
    ]
    assert {count for name, count in tokens.items() if "shared_experts" in name} == {TOKENS.numel()}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_folds_alone_leave_the_model_as_it_was(tmp_path, architecture):
    folder = build_tiny_model(architecture, tmp_path / "model", dtype=torch.float32)
    model = StreamedModel(folder, "cpu")
    codes = calibrated(model, tmp_path / "codes", "mxfp4", wider="mxfp8", fold=True)
    unquantized = codes.with_plan(dict.fromkeys(codes.plan, SOURCE))
    assert any("norm" in name for name in unquantized.layer(0).tensors)
    assert kl(model, unquantized.overlay) < 1e-5


@pytest.mark.parametrize(
    "spoil",
    [
        lambda link: replace(link, readers=link.readers[1:]),
        lambda link: replace(link, gain_offset=0.0),
    ],
    ids=["a reader is left out", "the norm's offset is ignored"],
)
def test_a_wrong_fold_fails_its_check(tmp_path, monkeypatch, spoil):
    model = StreamedModel(build_tiny_model("qwen3_5", tmp_path / "model"), "cpu")
    fold = observed.folded_tensors
    monkeypatch.setattr(
        observed,
        "folded_tensors",
        lambda layer, folds: fold(layer, [replace(one, link=spoil(one.link)) for one in folds]),
    )
    outcome = calibrate(
        model.folder, TOKENS, recipe_for(model, "int4_awq", "rtn"), tmp_path / "out", "cpu"
    )
    assert outcome.checks["folding_kept_function"][0].severity == "error"


def test_fused_projections_share_their_scales(llama, tmp_path):
    weights = calibrated(llama, tmp_path, "nvfp4", "gptq").layer(0).weights
    fused = [weights[f"model.layers.0.self_attn.{name}_proj"] for name in "qkv"]
    assert len({(one.tensor_scale.item(), one.input_scale.item()) for one in fused}) == 1


def test_experts_that_saw_no_token_are_still_quantized(tmp_path):
    model = StreamedModel(build_tiny_model("mixtral", tmp_path / "model"), "cpu")
    outcome = calibrate(model.folder, TOKENS[:1, :1], recipe_for(model), tmp_path / "out", "cpu")
    unseen = next(name for name, count in outcome.facts["tokens"].items() if count == 0)
    layer = model.inventory.linears[unseen].layer
    assert Codes(tmp_path / "out").layer(layer).weights[unseen].dequantize().any()
    assert {one.severity for one in outcome.checks["every_layer_covered"]} <= {"warning", "info"}


def test_a_rotation_helps_mxfp4(llama, tmp_path):
    plain, rotated = (
        calibrated(llama, tmp_path / f"{n}", "mxfp4", "gptq", rotate=n) for n in (None, 32)
    )
    assert kl(llama, rotated.overlay) < 0.9 * kl(llama, plain.overlay)


def test_an_fp8_cache_counts_in_the_measured_quality(llama, tmp_path):
    codes = calibrated(llama, tmp_path, "mxfp8", "gptq", kv_cache=True)
    assert list(codes.layer(1).cache_scales) == ["model.layers.1.self_attn"]
    without = kl(llama, lambda index: replace(codes.overlay(index), cache_scales={}))
    assert without < kl(llama, codes.overlay) < 3 * without


def test_a_refit_follows_a_mixed_plan(llama, tmp_path):
    spec = recipe_for(llama, wider="fp8", fold=True)
    plan = {name: "fp8" if "self_attn" in name else "nvfp4" for name in spec.linears}
    plan["model.layers.0.mlp.down_proj"] = SOURCE
    assert refit(llama.folder, TOKENS, spec, plan, tmp_path / "mixed", "cpu").passed
    mixed = Codes(tmp_path / "mixed")
    assert {
        name: one.format.name for name, one in mixed.layer(1).weights.items()
    }.items() <= plan.items()
    assert "model.layers.0.mlp.down_proj.weight" in mixed.layer(0).tensors
    assert kl(llama, mixed.overlay) < 0.7 * kl(
        llama, calibrated(llama, tmp_path / "narrow", fold=True).overlay
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["gptq", "best", "max"])
def test_a_resumed_run_redoes_no_layer_and_writes_the_same_bytes(
    llama, tmp_path, monkeypatch, method, device
):
    calibrated(llama, tmp_path / "undisturbed", "nvfp4", method, device=device, fold=True)
    write, written = driver.write_layer, []

    def crash_once(file, *args):
        written.append(file.name)
        if len(written) == 2:
            raise KeyboardInterrupt
        write(file, *args)

    monkeypatch.setattr(driver, "write_layer", crash_once)
    with pytest.raises(KeyboardInterrupt):
        calibrated(llama, tmp_path / "resumed", "nvfp4", method, device=device, fold=True)
    calibrated(llama, tmp_path / "resumed", "nvfp4", method, device=device, fold=True)
    assert written.count("layer-00000.safetensors") == 1
    assert contents(tmp_path / "resumed") == contents(tmp_path / "undisturbed")


def test_the_checks_read_the_codes_that_were_written(llama, tmp_path, monkeypatch):
    lost, write = "nvfp4a16/model.layers.1.mlp.up_proj/block_scales", codes_file.write_tensors

    def write_without(file, tensors, metadata):
        write(file, {key: tensors[key] for key in tensors if key != lost}, metadata)

    monkeypatch.setattr(codes_file, "write_tensors", write_without)
    spec = recipe_for(llama, "nvfp4a16", "rtn", data_free=True, fold=False)
    (finding,) = calibrate(llama.folder, TOKENS, spec, tmp_path, "cpu").findings
    assert finding.subject == "model.layers.1.mlp.up_proj: block_scales"


@pytest.mark.parametrize(
    "architecture",
    ["llama", "deepseek_v3", "llama4_text", "gpt_oss", *in_full_matrix("qwen3_moe", "granitemoe")],
)
def test_a_lack_of_memory_changes_no_byte(tmp_path, monkeypatch, architecture):
    """Streams go to disk, nothing is remembered, and the experts are held on disk."""
    model = StreamedModel(build_tiny_model(architecture, tmp_path / "model"), "cpu")
    calibrated(model, tmp_path / "roomy", kv_cache=True, fold=True)
    for module in (memory, chunks):
        monkeypatch.setattr(module, "room", lambda device: 0)
    assert memory.keep(TOKENS).data_ptr() != TOKENS.data_ptr()
    calibrated(model, tmp_path / "cramped", kv_cache=True, fold=True)
    assert contents(tmp_path / "cramped") == contents(tmp_path / "roomy")
