"""--adapter: reading, applying, converting and releasing LoRA adapters."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from quant_pipeline import api
from quant_pipeline.calibration.adapters import convert_adapter
from quant_pipeline.calibration.codes import Codes
from quant_pipeline.calibration.folding.folds import folded_tensors
from quant_pipeline.checkpoint.adapter import CONFIG, WEIGHTS, read_adapter, read_adapters
from quant_pipeline.errors import Refusal
from quant_pipeline.loadtest import adapters
from quant_pipeline.models.adapters import adapted_linears
from quant_pipeline.models.inventory import take_inventory
from quant_pipeline.runtime.adapters import with_adapter
from quant_pipeline.runtime.driver import gather_hidden, run_model
from quant_pipeline.runtime.layer import Overlay
from quant_pipeline.runtime.streaming import StreamedModel
from tests.assets.conftest import text as text
from tests.loadtest.exports import make_export
from tests.lora import build_adapter
from tests.tiny_models import build_tiny_model

TOKENS = torch.randint(3, 300, (2, 24), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return build_tiny_model("llama", tmp_path_factory.mktemp("llama"))


def hidden(model, overlays=None):
    return gather_hidden(run_model(model, TOKENS, overlays))


def error(got, wanted):
    return ((got - wanted).norm() / wanted.norm()).item()


@pytest.mark.parametrize(
    ("architecture", "config", "scaling"),
    [
        ("llama", {"use_rslora": True}, 4),
        ("qwen3_moe", {"lora_alpha": 1, "alpha_pattern": {"[a-z_]+": 12}}, 3),
    ],
)
def test_an_adapter_acts_as_if_merged_and_converts_exactly(architecture, config, scaling, tmp_path):
    source = build_tiny_model(architecture, tmp_path / "source", dtype=torch.float32)
    folder = build_adapter(source, tmp_path / "adapter", only=lambda _: True, **config)
    merged = shutil.copytree(source, tmp_path / "merged")
    weights, factors = load_file(source / "model.safetensors"), load_file(folder / WEIGHTS)
    for name in take_inventory(source).linears:
        a, b = (factors[f"base_model.model.{name}.lora_{part}.weight"].float() for part in "AB")
        weights[f"{name}.weight"] += scaling * b @ a
    save_file(weights, merged / "model.safetensors", {"format": "pt"})
    model, adapter = StreamedModel(source, "cpu"), read_adapter(folder)
    wanted = hidden(StreamedModel(merged, "cpu"))
    assert error(hidden(model, with_adapter(model, adapter, None)), wanted) < 1e-4
    assert error(hidden(model), wanted) > 0.05

    export = make_export(source, tmp_path, "nvfp4", method="best", fold=True, engine=["vllm"])
    codes = Codes(export.codes)

    def folded(index):
        return Overlay(dict(folded_tensors(model.layer(index), codes.folds(index))))

    converted = convert_adapter(adapter, model.inventory, codes, tmp_path / "converted")
    assert error(hidden(model, with_adapter(model, converted, folded)), wanted) < 1e-4
    assert error(hidden(model, with_adapter(model, adapter, folded)), wanted) > 0.01


@pytest.mark.plants("adapter-works")
def test_an_unconverted_adapter_fails_on_a_folded_export(llama, tmp_path, monkeypatch):
    folder = build_adapter(llama, tmp_path / "sql", strength=0.15)
    options = {"method": "best", "fold": True, "engine": ["vllm"], "adapter": [folder]}
    export = make_export(llama, tmp_path, "int4_awq", **options)
    healthy = export.load_test(tmp_path / "healthy")
    assert healthy.passed, healthy.findings
    (measured,) = healthy.facts["adapters"]
    assert measured["converted"] and measured["effect"] > 2 * measured["kl"]
    assert [f.severity for f in healthy.findings if f.rule == "adapter-works"] == ["unchecked"]

    monkeypatch.setattr(adapters, "convert_adapter", lambda adapter, *_: adapter)
    broken = export.load_test(tmp_path / "broken")
    assert [f.rule for f in broken.findings if f.severity == "error"] == ["adapter-works"]


@pytest.mark.parametrize("fold", [True, False])
def test_only_a_converted_adapter_is_released(llama, text, tmp_path, light_run, fold):
    folder = build_adapter(llama, tmp_path / "secret folder" / "client-x")
    data = {"calibration": text, "samples": 4, "length": 32, "method": "gptq"}
    options = api.Options(engine="vllm", adapter=folder, fold=fold, **data)
    result = api.quantize(llama, "int4_awq", options, output=tmp_path / "out")
    assert result.status == "published", result.findings
    (served,) = (word for word in shlex.split(result.serve["vllm"]) if "client-x=" in word)
    checkpoint = Path(*result.checkpoints.values())
    released = checkpoint / "adapters/client-x"
    assert Path(served.partition("=")[2]) == (released if fold else folder)
    assert released.exists() == fold and api.passed(api.check(checkpoint, "vllm"))
    files = [
        file for file in (tmp_path / "out").rglob("*") if file.suffix in (".md", ".yaml", ".html")
    ]
    public = "".join(file.read_text() for file in files)
    assert "with it on both models" in public and ("client-x" in public) == fold
    assert "secret" not in public and "folder/client" not in public and str(llama) not in public


def with_tensors(**more):
    def edit(folder):
        save_file(load_file(folder / WEIGHTS) | more, folder / WEIGHTS)

    return edit


def with_config(**more):
    def edit(folder):
        (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | more))

    return edit


def pair(module, rows, columns):
    shapes = {"A": (4, columns), "B": (rows, 4)}
    return {f"base_model.model.{module}.lora_{k}.weight": torch.ones(shapes[k]) for k in shapes}


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (lambda folder: (folder / CONFIG).unlink(), "save_pretrained"),
        (lambda folder: (folder / WEIGHTS).rename(folder / "adapter_model.bin"), "never opened"),
        (with_config(use_dora=True), "sets use_dora"),
        (with_config(init_lora_weights="pissa_niter_4"), "trained on other weights"),
        (with_config(peft_type="IA3"), "not a LoRA one"),
        (with_tensors(**{"base_model.model.lm_head.weight": torch.ones(2, 2)}), "not half of"),
        (with_tensors(**pair("model.layers.99.mlp.up_proj", 8, 8)), "not a linear layer"),
        (with_tensors(**pair("model.layers.0.mlp.up_proj", 8, 8)), "as 8 x 8"),
    ],
)
def test_a_wrong_adapter_is_refused(llama, tmp_path, edit, said):
    edit(folder := build_adapter(llama, tmp_path / "adapter"))
    with pytest.raises(Refusal, match=said):
        adapted_linears(read_adapter(folder), take_inventory(llama))


def test_two_adapters_need_two_names(llama, tmp_path):
    folders = [build_adapter(llama, tmp_path / run / "checkpoint-500") for run in "ab"]
    with pytest.raises(Refusal, match="served as checkpoint-500"):
        read_adapters(folders)
