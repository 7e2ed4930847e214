import json
import re
from dataclasses import replace

import pytest
from click.testing import CliRunner

from quant_pipeline.cli.main import main
from quant_pipeline.cli.output import console
from quant_pipeline.devices.memory import Memory
from quant_pipeline.errors import Refusal
from quant_pipeline.planning.feasibility import assess
from quant_pipeline.preflight import estimates
from quant_pipeline.preflight.estimator.machines import GPUS
from quant_pipeline.preflight.needs import Needs
from tests.preflight.rehearsal.helpers import (
    LLAMA_8B,
    LLAMA_70B,
    QWEN3_235B,
    config_only,
    request,
    text_file,
)
from tests.tiny_models import build_tiny_model


def invoke(command, folder, *options):
    return CliRunner().invoke(main, [command, str(folder), "--device", "cpu", *options])


def test_plan_prints_each_layers_fate_and_the_estimates(tmp_path, monkeypatch):
    monkeypatch.setattr(console, "_width", 200)  # Wide enough that no cell of a table wraps.
    folder = config_only(tmp_path, LLAMA_8B)
    options = ("--format", "int4_awq", "--exclude", "o_proj", "--engine", "vllm", "--method", "rtn")
    result = invoke("plan", folder, *options)
    assert result.exit_code == 0, result.output
    printed = " ".join(result.output.split())
    for part in ("groups of 128", "left: --exclude o_proj", "16.1 GB -> 6.5 GB", "vllm", "time"):
        assert part in printed
    assert "estimating" in result.stderr and "estimating" not in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "weights"),
    [(LLAMA_8B, 8_030_261_248), (LLAMA_70B, 70_553_706_496), (QWEN3_235B, 235_093_634_560)],
)
def test_plan_takes_real_dimensions(tmp_path, monkeypatch, config, weights):
    memory = Memory(64 * 2**30, 64 * 2**30)
    monkeypatch.setattr("quant_pipeline.serving.embedded.capacity.device_memory", lambda _: memory)
    result = invoke("plan", config_only(tmp_path, config), "--format", "fp8", "--json")
    plan = json.loads(result.stdout)
    assert (plan["status"], plan["source_bytes"]) == ("feasible", 2 * weights)
    assert plan["engines"]["transformers"]["verdict"] == ("ran" if weights < 1e10 else "contract")


def test_planned_size_is_within_two_percent(tmp_path):
    folder = build_tiny_model("qwen3_5_multimodal", tmp_path)
    options = ["--json", "--method", "rtn", "--exclude", "out_proj", "--engine", "vllm"]
    options += ["--calibration", text_file(folder), "--samples", "8", "--length", "48"]
    planned, ran = (json.loads(invoke(name, folder, *options).stdout) for name in ("plan", "run"))
    # Less what is only copied, which would hide an error in the rest.
    saved = [each["source_bytes"] - each["bytes"] for each in (planned, ran)]
    assert saved[0] == pytest.approx(saved[1], rel=0.02)
    assert planned["bytes"] == pytest.approx(ran["bytes"], rel=0.02)


def test_the_layers_are_printed_before_the_rehearsal_starts(tmp_path, monkeypatch):
    def refuse(*_):
        raise Refusal("The rehearsal has started.", "")

    monkeypatch.setattr("quant_pipeline.stages.rehearsal.rehearse_request", refuse)
    options = ("--format", "fp8", "--method", "gptq", "--samples", "8", "--length", "64")
    result = invoke("plan", config_only(tmp_path, LLAMA_8B), *options)
    assert "The rehearsal has started." in result.stderr
    assert "by gptq, calibrated on 8 x 64 tokens, for transformers" in result.stdout
    assert "14336 x 4096" in result.stdout


def test_a_refused_format_does_not_stop_the_others(tmp_path):
    folder = build_tiny_model("mixtral", tmp_path)
    options = ("--engine", "transformers", "--method", "rtn", "--json")
    result = invoke("plan", folder, "--format", "nvfp4,fp8", *options)
    statuses = [json.loads(line)["status"] for line in result.stdout.splitlines()]
    assert (result.exit_code, statuses) == (2, ["refused", "feasible"])
    assert "--engine" in result.stderr


def test_plan_foresees_why_answers_could_not_be_measured(tmp_path, monkeypatch):
    monkeypatch.delenv("QUANT_PIPELINE_ENGINE_VLLM", raising=False)
    folder = build_tiny_model("llama", tmp_path, max_position_embeddings=256)
    options = ("--engine", "vllm", "--method", "rtn", "--json", "--answer-tokens")
    too_long, unserved = (
        json.loads(invoke("plan", folder, *options, cap).stdout) for cap in ("256", "8")
    )
    assert too_long["status"] == "refused" and "context of 256" in str(too_long["findings"])
    assert unserved["status"] == "feasible"
    assert "need an engine that runs" in str(unserved["findings"])


@pytest.mark.plants("resources")
@pytest.mark.parametrize(
    ("memory", "disk", "said"), [(4, 999, "GPU memory"), (999, 4, "free disk")]
)
def test_a_run_that_the_machine_cannot_hold_is_refused(tmp_path, monkeypatch, memory, disk, said):
    facts = assess(request(), config_only(tmp_path, LLAMA_8B)).facts
    usage = estimates.shutil.disk_usage(tmp_path)

    def with_gigabytes(memory, disk, **options):
        monkeypatch.setattr(estimates, "device_memory", lambda _: Memory(memory * 10**9, 0))
        monkeypatch.setattr(
            estimates.shutil, "disk_usage", lambda _: usage._replace(free=disk * 10**9)
        )
        machine = replace(GPUS["h100"], memory=memory * 10**9)
        Needs(facts, tmp_path, machine).refuse_if_too_large(request(**options), tmp_path)

    with_gigabytes(999, 999)
    with_gigabytes(memory, disk, ignore_estimates=True)
    with pytest.raises(Refusal, match=said):
        with_gigabytes(memory, disk)


@pytest.mark.parametrize(("gigabytes", "advice"), [(5, None), (16, "rtn")])
def test_the_advice_for_too_little_memory_works(tmp_path, monkeypatch, gigabytes, advice):
    wanted = request(samples=256, length=2048, calibration=["text.jsonl"])
    facts = assess(wanted, config_only(tmp_path, LLAMA_70B)).facts
    needs = Needs(facts, tmp_path, replace(GPUS["h100"], memory=gigabytes * 10**9))
    (lack,) = needs.memory_shortage(wanted)
    method = re.search(r"--method (\w+)", lack.fix)
    assert "--samples" not in lack.fix and (method and method[1]) == advice
    if advice:
        assert needs.peak(wanted.model_copy(update={"method": advice})) <= gigabytes * 10**9


def test_plan_estimates_for_a_machine_that_is_yet_to_be_rented(tmp_path):
    folder = config_only(tmp_path, LLAMA_70B)
    one, eight = (
        json.loads(invoke("plan", folder, "--calibrate-on", gpus, "--json").stdout)
        for gpus in ("H100", "8xh100")
    )
    assert (one["device"], eight["device"]) == ("h100", "8xh100")
    assert 20e9 < one["device_bytes"] < 70e9 and 2e9 < one["copied_bytes"] < 10e9
    assert eight["stage_seconds"]["calibration"] < one["stage_seconds"]["calibration"] / 2
    # The model is too large to write its own calibration data there, so it gets public chats.
    (note,) = [each for each in one["findings"] if each["subject"] == "--calibration"]
    assert note["severity"] == "info" and "UltraChat" in note["message"]
    unknown = invoke("plan", folder, "--calibrate-on", "1-6xh100", "--json")
    assert json.loads(unknown.stdout)["status"] == "refused"
    assert unknown.exit_code == 2 and "8xh100" in unknown.stderr
