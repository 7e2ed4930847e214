"""Installed CUDA kernels for linear attention and state space layers are never called."""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import SimpleNamespace

import pytest
import transformers
from transformers.integrations import hub_kernels
from transformers.utils import is_torchdynamo_exporting

from quant_pipeline.models.token_mixers import find_token_mixers, ignores_left_padding
from quant_pipeline.serving.embedded.worker import Worker
from tests.tiny_models import build_tiny_model, example_config


class CudaOnlyPackage(SimpleNamespace):
    """Each of its attributes is another such package, and calling any of them fails."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args, **kwargs):
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")


def install_kernels(model_type, monkeypatch):
    """Rebind the model's functions as a fresh process would, with the packages installed."""
    monkeypatch.setattr(hub_kernels, "is_torchdynamo_exporting", is_torchdynamo_exporting)
    name = f"transformers.models.{model_type}.modeling_{model_type}"
    module, fresh = import_module(name), find_spec(name)
    for package in ("fla", "causal_conv1d", "mamba_ssm"):
        monkeypatch.setitem(sys.modules, package, CudaOnlyPackage())
    fresh.loader.exec_module(copy := module_from_spec(fresh))
    for key, value in vars(copy).items():
        if "is_new_implementation" in getattr(getattr(value, "__code__", None), "co_freevars", ()):
            monkeypatch.setattr(module, key, value)


@pytest.mark.parametrize("model_type", ["qwen3_next", "nemotron_h"])
def test_they_are_not_reached_on_a_cpu(model_type, tmp_path, monkeypatch):
    config, folder = example_config(model_type), build_tiny_model(model_type, tmp_path)
    model, worker = transformers.AutoModelForCausalLM.from_pretrained(folder), Worker()

    install_kernels(model_type, monkeypatch)
    with pytest.raises(ValueError, match="Triton"):
        model(model.dummy_inputs["input_ids"])
    assert find_token_mixers(config) and ignores_left_padding(config)

    monkeypatch.setattr(hub_kernels, "is_torchdynamo_exporting", is_torchdynamo_exporting)
    worker.load("AutoModelForCausalLM", str(folder), "cpu")
    assert len(worker.generate([[5, 6, 7]], 2)) == 1
