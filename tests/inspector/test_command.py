import json
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner

from quant_pipeline.cli.main import main
from quant_pipeline.fs import files
from tests.servers import minio as minio


def check(*arguments):
    return CliRunner().invoke(main, ["check", *map(str, arguments)], catch_exceptions=False)


def report(*arguments):
    result = check(*arguments, "--json")
    return result.exit_code, json.loads(result.stdout)


def test_a_healthy_checkpoint(healthy):
    folder = healthy("nvfp4").folder
    assert report(folder, "--engine", "vllm,sglang") == (
        0,
        {"ok": True, "status": "passed", "findings": [], "engines": {}, "evidence": {}},
    )
    assert "Passed" in check(folder).stdout


def test_a_faulty_checkpoint(healthy):
    code, answer = report(healthy("int4_awq", "trtllm").folder, "--engine", "vllm")
    assert (code, answer["ok"], answer["status"]) == (1, False, "failed")
    assert list(answer["findings"][0]) == ["rule", "severity", "subject", "message", "fix"]


def test_an_unknown_method_is_neither_passed_nor_broken(checkpoint):
    made = checkpoint("fp8")
    with made.json() as config:
        config["quantization_config"] = {"quant_method": "[bold]hqq"}
    code, answer = report(made.folder, "--deep")
    assert (code, answer["status"]) == (2, "unchecked")
    assert not answer["ok"] and report(made.folder)[0] == 0
    output = check(made.folder).stdout
    assert "[bold]hqq" in output and "Passed" not in output


def test_unknown_parts_of_a_known_layout_are_unchecked(checkpoint):
    made = checkpoint("fp8", "trtllm", "qwen3_moe")
    with made.tensors() as tensors:
        tensors["model.embed_tokens.weight_scale"] = torch.ones(1)
        for name in [name for name in tensors if "layers.1.mlp.experts." in name]:
            del tensors[name]
        stacked = torch.ones(4, 128, 256).to(torch.float8_e4m3fn)
        tensors["model.layers.1.mlp.experts.gate_up_proj"] = stacked
    made.exclude(lambda names: [name for name in names if "embed" not in name])
    code, answer = report(made.folder, "--source", made.source, "--deep")
    assert (code, answer["status"]) == (2, "unchecked"), answer


def test_another_models_source_is_an_error_and_no_crash(healthy):
    other = healthy("fp8", architecture="qwen3_5_multimodal").source
    assert report(healthy("fp8").folder, "--source", other, "--deep")[0] == 1


@pytest.mark.parametrize(
    "damage",
    [
        {"config_groups": ["a"]},
        {"config_groups": {"a": {"weights": {"num_bits": 4}}}},
        {"ignore": ["re:("]},
        {"ignore": [3]},
        {"ignore": "lm_head"},
        {"transform_config": {"config_groups": {"v": {}}}},
    ],
    ids=str,
)
def test_a_malformed_config_is_a_finding(checkpoint, damage):
    made = checkpoint("fp8")
    with made.json() as config:
        config["quantization_config"] |= damage
    code, answer = report(made.folder, "--engine", "vllm")
    assert (code, answer["findings"][0]["subject"]) == (1, "quantization_config")


def test_a_lost_config_is_an_error(checkpoint):
    made = checkpoint("fp8")
    with made.json() as config:
        del config["quantization_config"]
    assert report(made.folder)[0] == 1
    assert report(made.source)[1]["status"] == "unchecked"


def test_refusals(checkpoint, tmp_path):
    folder = checkpoint("fp8").folder
    for arguments, words in (
        ([tmp_path / "absent"], "no folder"),
        ([folder, "--engine", "vlm"], "Unknown engine"),
        ([folder, "--tp", "0"], "parallel size"),
        ([folder, "--gpu", "h100"], "--engine"),
        ([folder, "--source", folder], "checkpoint itself"),
    ):
        result = check(*arguments)
        assert result.exit_code == 2 and words in result.stderr
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    assert "truncated" in check(folder).stderr


def test_the_default_check_loads_no_heavy_library(healthy):
    script = (
        "import sys; from quant_pipeline.cli.main import main\n"
        "main(sys.argv[1:], standalone_mode=False)\n"
        "assert not {'torch', 'transformers', 'dagster'} & sys.modules.keys()"
    )
    arguments = ["check", healthy("nvfp4").folder, "--engine", "transformers,vllm", "--tp", "2"]
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True)
    assert result.returncode == 0 and b"Passed" in result.stdout, result.stderr


@pytest.mark.slow
def test_on_s3(checkpoint, minio, monkeypatch):
    made, bucket = checkpoint("nvfp4"), minio.new_bucket()
    with made.tensors() as tensors:
        tensors["model.layers.1.mlp.up_proj.weight_global_scale"] *= 16
    for name, folder in {"quantized": made.folder, "source": made.source}.items():
        for file in folder.iterdir():
            files.upload(file, files.locate(f"{bucket}/{name}/{file.name}"))
    compared = report(f"{bucket}/quantized", "--source", f"{bucket}/source")
    assert compared == report(made.folder, "--source", made.source)

    downloads, download = [], files.download
    monkeypatch.setattr(files, "download", lambda *a: (downloads.append(a[1].name), download(*a)))
    code, answer = report(f"{bucket}/quantized")
    assert (code, answer["findings"][0]["rule"]) == (1, "fused-agree")
    assert "config.json" in downloads and "model.safetensors" not in downloads
    assert check(f"{bucket}/absent").exit_code == 2
