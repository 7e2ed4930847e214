"""What the two layouts' files hold."""

import json
import subprocess
import sys
import weakref

import pytest
import torch

from quant_pipeline.checkpoint.files import read_config, read_headers
from quant_pipeline.engines.engine import parse_engine
from quant_pipeline.engines.serving import anywhere, layouts_for
from quant_pipeline.export import shards
from quant_pipeline.export.checkpoint import export
from quant_pipeline.export.checks import check_export
from quant_pipeline.export.scales import stored_block_scales
from quant_pipeline.formats import FORMATS
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.fs.background import Background
from quant_pipeline.inspector.numbers.reader import read_linear
from quant_pipeline.inspector.stored import StoredCheckpoint
from quant_pipeline.schema.steps import EXPORT
from tests.pairs import pairs

ATTENTION = "model.layers.1.self_attn"


@pytest.mark.parametrize(("format", "widen"), pairs(FORMATS, [None, ".self_attn."]))
def test_both_layouts_hold_exactly_the_calibrated_weights(calibrated, format, widen):
    run = calibrated("llama", format, widen=widen, method="gptq")
    checkpoints = [StoredCheckpoint(run.write(engine)) for engine in ("vllm", "trtllm")]
    weights = run.codes.layer(0).weights | run.codes.layer(1).weights
    for checkpoint in checkpoints:
        assert checkpoint.known.keys() == weights.keys()
        for name, weight in weights.items():
            assert torch.equal(read_linear(checkpoint, name).weight, weight.dequantize())


def test_export_reports_its_facts_and_passes_its_checks(calibrated, tmp_path):
    run = calibrated("llama", "int4_awq", engine=["transformers", "vllm", "trtllm"])
    layouts = layouts_for(
        run.request,
        anywhere([run.request.format], read_config(run.source)),
        read_config(run.source),
    )
    outcome = export(run.request, run.source, run.codes.folder, layouts, tmp_path / "out", "cpu")
    assert outcome.passed, outcome.findings
    assert outcome.checks.keys() == EXPORT.checks.keys()
    assert outcome.facts["layouts"]["trtllm"] == "modelopt"
    # ModelOpt's layout, the larger, has a 16-bit scale for each input of o_proj and down_proj.
    assert outcome.facts["bits"] == pytest.approx(4.125 + 16 * (128 + 256) / 147_456)
    for folder in (tmp_path / "out").iterdir():
        codes_and_scales = sum(
            info.end - info.start
            for name, info in read_headers(folder).items()
            if name.endswith(("proj.weight", ".weight_packed", ".weight_scale"))
        )
        assert codes_and_scales * 8 == 4.125 * 2 * 147_456


@pytest.mark.parametrize("engine", ["vllm", "trtllm"])
def test_bytes_are_the_same_every_time(calibrated, engine):
    run = calibrated("qwen3_5_multimodal", "nvfp4", widen=".mlp.")
    first, second = (
        {file.name: file.read_bytes() for file in run.write(engine, name).iterdir()}
        for name in ("first", "second")
    )
    assert first == second


def test_small_files_are_carried_over_and_other_weights_are_not(calibrated):
    run = calibrated("qwen3_5_multimodal", "fp8", model={"sharded": True})
    (run.source / "LICENSE").write_text("terms")
    (run.source / "pytorch_model.bin").write_bytes(b"another copy")
    folder = run.write()
    for name in ("LICENSE", "tokenizer.json", "chat_template.jinja", "preprocessor_config.json"):
        assert (folder / name).read_bytes() == (run.source / name).read_bytes()
    assert [file.name for file in folder.glob("*model*")] == ["model.safetensors"]
    assert (folder / "model.safetensors").stat().st_mode == (folder / "LICENSE").stat().st_mode


def test_parts_are_carried_over_and_what_would_mislead_is_not(calibrated):
    run = calibrated("llama", "fp8", model={"dtype": "float16"})
    (run.source / "model.safetensors").rename(run.source / "tuned.safetensors")
    config = read_config(run.source) | {"transformers_weights": "tuned.safetensors", "dtype": None}
    kept = {"modules.json": [{"path": "2_Dense"}], "2_Dense/model.safetensors": "weights"}
    left = ["params.json", "quantize_config.json", "model.safetensors.index.json", "onnx/a.json"]
    for name, value in (kept | {name: {} for name in left} | {"config.json": config}).items():
        (run.source / name).parent.mkdir(exist_ok=True)
        (run.source / name).write_text(json.dumps(value))
    folder = run.write()
    assert {name: json.loads((folder / name).read_text()) for name in kept} == kept
    assert not [name for name in left if (folder / name).exists()]
    assert run.load().dtype == torch.float16


@pytest.mark.parametrize(("format", "said"), [("fp8", False), ("nvfp4", True)])
def test_another_dtype_than_the_sources_is_pointed_out(calibrated, format, said):
    run = calibrated("llama", format, model={"dtype": "float16"})
    readers = {run.write(): [parse_engine("transformers")]}
    findings = check_export(run.request, run.source, run.codes, readers, "cpu")
    assert any("source is float16" in f.message for f in findings["files_meet_contract"]) == said


def test_cache_scales_go_under_each_layouts_names(calibrated):
    run = calibrated("llama", "fp8", kv_cache="fp8")
    key, value = run.codes.layer(1).cache_scales[ATTENTION]
    compressed, modelopt = run.tensors("vllm"), run.tensors("trtllm")
    assert compressed[f"{ATTENTION}.k_scale"] == modelopt[f"{ATTENTION}.k_proj.k_scale"] == key
    assert compressed[f"{ATTENTION}.v_scale"] == modelopt[f"{ATTENTION}.v_proj.v_scale"] == value
    config = json.loads((run.write("trtllm") / "hf_quant_config.json").read_text())
    assert config["quantization"]["kv_cache_quant_algo"] == "FP8"


def test_unfused_int4_linears_get_a_neutral_pre_quant_scale(calibrated):
    tensors = calibrated("llama", "int4_awq").tensors("trtllm")
    scales = {name: scale for name, scale in tensors.items() if name.endswith("pre_quant_scale")}
    assert {name.split(".")[-2] for name in scales} == {"o_proj", "down_proj"}
    assert all((scale == 1).all() for scale in scales.values())


def test_only_the_old_trtllm_gets_the_qwen3_5_workaround(calibrated):
    run = calibrated("qwen3_5", "int4_awq", engine=["trtllm@1.3.0rc15"])
    old, new = run.tensors("trtllm@1.3.0rc15"), run.tensors("trtllm")
    assert old.keys() - new.keys() == {f"{name}.weight_scale_2" for name in run.codes.plan}
    assert new["model.layers.0.linear_attn.in_proj_qkv.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize("format", ["nvfp4", "int4_awq", "mxfp4"])
def test_a_scale_is_never_rounded(format):
    weight = QuantizedWeight(FORMATS[format], torch.zeros(1, 1), torch.tensor([[0.3]]), None, None)
    with pytest.raises(ValueError, match="would round"):
        stored_block_scales(weight, torch.bfloat16)


def test_a_written_shard_is_let_go(tmp_path):
    alive = weakref.WeakSet()
    with Background() as thread:
        writer = shards.ShardWriter(tmp_path, 128, thread)
        for number in range(21):
            alive.add(tensor := torch.full((4, 4), float(number)))
            writer.add({f"layer{number}": tensor})
            # Two shards are held, and the thread may not have dropped the one before just yet.
            assert len(alive) <= 6 and len(writer.written) >= number - 2
        writer.finish()
    writer.name_files()
    headers = read_headers(tmp_path)
    assert len(headers) == len(writer.written) == 21
    assert headers["layer20"].file.name == "model-00011-of-00011.safetensors"


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([123e6] * 32 + [1e9] * 2, 32 * 2**20),
        ([480e6] * 80 + [2e9] * 2, 2**30),
        # An MTP layer's experts are copied one matrix at a time.
        ([6.4e9] * 61 + [29e6] * 768, 4 * 2**30),
        ([200e6] * 30 + [3e6] * 768, 2**28),
    ],
    ids=["8B", "70B", "671B", "small with an MTP layer"],
)
def test_shards_grow_until_there_are_few(sizes, expected):
    assert shards.shard_bytes(sizes) == expected
    assert sum(min(size, expected) for size in sizes) / expected < 70


@pytest.mark.slow
def test_modelopt_is_imported_only_for_its_layout():
    modules = "quant_pipeline.export.compressed, quant_pipeline.preflight.rehearsal.rehearse"
    script = f"import sys, {modules}; sys.exit('modelopt' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
