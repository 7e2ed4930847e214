"""Pins and data-free rounding, from the command line to the published files."""

from pathlib import Path

import pytest

from quant_pipeline.data import generation
from quant_pipeline.formats import FORMATS
from quant_pipeline.inspector.stored import StoredCheckpoint
from tests.assets.helpers import as_flags, invoke, json_lines


def run(model, format, options):
    (result,) = json_lines(
        invoke("run", model, "--format", format, "--json", *as_flags(options)).stdout
    )
    assert result["status"] == "published", result["findings"]
    return result


@pytest.mark.parametrize("budget", [{"bits": 8.5, "method": "best"}, {"max_kl": 0.5}], ids=str)
def test_a_budget_leaves_pins_alone(model, quick, budget):
    pins = ["attention=mxfp8", "0.mlp.down_proj=none", "1.mlp.down_proj=nvfp4", "lm_head=fp8"]
    result = run(model, "nvfp4", quick | budget | {"layer": pins, "engine": "vllm"})
    folder = Path(result["checkpoints"]["compressed-tensors"])
    held = {
        name.removeprefix("model.layers."): next(f for f in FORMATS if FORMATS[f].is_like(scheme))
        for name, (_, scheme) in StoredCheckpoint(folder).known.items()
    }
    assert {held[name] for name in held if "self_attn" in name} == {"mxfp8"}
    assert "0.mlp.down_proj" not in held
    assert (held["1.mlp.down_proj"], held["lm_head"]) == ("nvfp4", "fp8")
    searched = {held[name] for name in held if "up_proj" in name}
    assert ("fp8" in searched) == ("bits" in budget) and result["bits"] <= 8.5
    assert "attention=mxfp8" in (folder / "README.md").read_text()
    assert json_lines(invoke("compare", model, "--json").stdout)[0]["layer"] == pins


def test_plan_shows_each_layers_format(model, quick):
    words = as_flags(quick | {"layer": ["mlp=nvfp4", "lm_head=fp8_dynamic"], "gpu": "h100"})
    (plan,) = json_lines(invoke("plan", model, "--format", "fp8", "--json", *words).stdout)
    pinned = {row["name"].rpartition(".")[2]: row["pinned"] for row in plan["layers"]}
    assert (pinned["q_proj"], pinned["up_proj"], pinned["lm_head"]) == (
        None,
        "nvfp4",
        "fp8_dynamic",
    )
    assert [one["subject"] for one in plan["findings"] if one["rule"] == "fast-kernels"] == [
        "nvfp4"
    ]


def test_plan_numbers_the_layers_whose_fates_differ(model, quick):
    words = as_flags(quick | {"layer": "last:1=none", "engine": "vllm"})
    shown = invoke("plan", model, "--format", "fp8_dynamic", *words).stdout
    assert "layers.[0].mlp" in shown and "layers.[1].mlp" in shown


def test_data_free_rounding_is_measured_on_text_that_no_model_wrote(model, text, monkeypatch):
    monkeypatch.delattr(generation, "generate_sequences")
    # Far more samples than the file holds, as none is needed.
    options = {"method": "rtn", "samples": 1000, "length": 64}
    result = run(model, "fp8_dynamic", options | {"evaluation": text})
    assert 0 < result["kl"] < 0.05 and result["engines"] == {"transformers": "ran"}
    assert (
        "| Calibration | none |"
        in Path(result["checkpoints"]["compressed-tensors"], "README.md").read_text()
    )
    assert run(model, "mxfp8", options | {"calibration": text, "engine": "vllm"})["kl"] > 0
