"""TensorRT-LLM's wheel isn't on PyPI, so its loader probe is tried on an imitation of its API."""

import shlex
import sys

import pytest

from quant_pipeline.engines.trtllm_loader_probe import LIMIT
from quant_pipeline.loadtest.on_loader import try_loader
from quant_pipeline.schema.request import Options
from quant_pipeline.serving.launcher import find_installation, parse_launcher
from tests.inspector.conftest import healthy as healthy

MODULES = {
    "mapping.py": "from types import SimpleNamespace as Mapping",
    "_torch/model_config.py": """
import os
from types import SimpleNamespace as Fields

def load_quant_config():
    assert os.environ["FAULT"] != "config", "unknown algorithm"
    return Fields(quant_algo="FP8")

class ModelConfig:
    def from_pretrained(folder, trust_remote_code, mapping):
        if os.environ["FAULT"] == "import":
            import libcuda
        text = Fields(architectures=["Model"], get_text_config=lambda: text)
        return Fields(pretrained_config=text, quant_config=load_quant_config())
""",
    "_torch/models/checkpoints/auto_mapper.py": """
import os

class Default:
    def init_model_and_config(self, model, config):
        assert model.model_config is config

class Mapper(Default):
    def preprocess_weights(self, weights):
        fault, has_scales = os.environ["FAULT"], any("_scale" in name for name in weights)
        assert fault != "any model"
        assert not (fault == "scales" and has_scales), "a scalar has no rows"
        assert not (fault == "gpu" and has_scales), "Torch not compiled with CUDA enabled"

class AutoCheckpointMapper:
    def get(format, name=None):
        return Mapper() if name else Default()
""",
    # The imitated mapper reads only names, and importing torch would take most of the test's time.
    "../safetensors/torch.py": """
import json

def load_file(file):
    data = file.read_bytes()
    return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
""",
    "../safetensors/__init__.py": "",
    "../tensorrt_llm-1.4.0rc1.dist-info/METADATA": "Name: tensorrt_llm\nVersion: 1.4.0rc1\n",
}


@pytest.mark.parametrize(
    ("fault", "verdict", "said"),
    [
        ("none", "loaded", "No model class was built"),
        ("config", "failed", "unknown algorithm"),
        ("scales", "failed", "a scalar has no rows"),
        ("import", "contract", "libcuda"),
        ("any model", "contract", "could not judge"),
        ("gpu", "contract", "could not judge"),
    ],
)
def test_only_an_error_that_quantization_causes_fails_an_export(
    healthy, tmp_path, fault, verdict, said
):
    for name, text in MODULES.items():
        file = (tmp_path / "tensorrt_llm" / name).resolve()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    path = f"PATH={sys.prefix}/bin:/usr/bin:/bin"
    prefix = shlex.join(["env", f"PYTHONPATH={tmp_path}", path, f"FAULT={fault}"])
    installed = find_installation("trtllm", parse_launcher("trtllm", prefix))
    outcome = try_loader(installed, Options(tp=2), healthy("fp8", "trtllm").folder, tmp_path)
    assert (outcome.facts["verdict"], outcome.passed) == (verdict, verdict != "failed")
    assert said in " ".join(finding.message for finding in outcome.findings)
    # The model card repeats this fact, so it must not quote the log, which may hold local paths.
    published = {"loaded": LIMIT, "contract": "trtllm's loader could not judge the checkpoint."}
    assert outcome.facts.get("unverified") == published.get(verdict)
