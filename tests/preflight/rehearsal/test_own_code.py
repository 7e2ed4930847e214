"""A model whose architecture is its own code."""

import json

import pytest

from quant_pipeline.api import Options, Refusal, quantize
from tests.preflight.rehearsal.helpers import text_file
from tests.tiny_models import build_tiny_model

CONFIGURATION = """
from transformers import LlamaConfig

with open({witness!r}, "w"):
    pass


class OwnConfig(LlamaConfig):
    model_type = "own"
"""
MODELING = """
from transformers import LlamaForCausalLM

from .configuration_own import OwnConfig


class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""
AUTO_MAP = {
    "AutoConfig": "configuration_own.OwnConfig",
    "AutoModelForCausalLM": "modeling_own.OwnForCausalLM",
}


@pytest.mark.slow
def test_its_code_runs_only_when_trusted_and_it_is_then_published(tmp_path):
    model, witness = build_tiny_model("llama", tmp_path / "own"), tmp_path / "it ran"
    (model / "configuration_own.py").write_text(CONFIGURATION.format(witness=str(witness)))
    (model / "modeling_own.py").write_text(MODELING)
    own = {"model_type": "own", "architectures": ["OwnForCausalLM"], "auto_map": AUTO_MAP}
    config = model / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | own))
    options = {"calibration": [text_file(tmp_path)], "samples": 8, "length": 48, "method": "rtn"}

    with pytest.raises(Refusal, match="--trust-remote-code"):
        quantize(model, "fp8", Options(**options))
    assert not witness.exists()

    result = quantize(model, "fp8", Options(**options, trust_remote_code=True))
    assert (result.status, result.engines) == ("published", {"transformers": "ran"})
    assert witness.exists()
