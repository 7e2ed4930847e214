"""The model types that people serve today, from a request to a checkpoint that vLLM served."""

import pytest

from quant_pipeline import api
from quant_pipeline.store.artifacts import Store
from tests.conformance.test_emulation import configured, launcher, serving_only_the_model  # noqa: F401
from tests.pairs import in_full_matrix
from tests.preflight.rehearsal.helpers import text_file
from tests.preflight.rehearsal.model_types import small_model

pytestmark = pytest.mark.slow

EMULATED = "glm4_moe_lite kimi_k25 qwen3_vl_moe gpt_oss llama4 gemma4 mistral4 granitemoe"
EMULATED += " granitemoehybrid idefics3"
# Their attention needs kernels that the plugin lacks, so vLLM isn't started for them.
BY_CONTRACT = "deepseek_v4 glm_moe_dsa kimi_linear"
FORMATS = ["nvfp4", *in_full_matrix("fp8")]
OPTIONS = {"gpt_oss": {"layer": ["experts=none"]}}


def publish(model_type, format, folder):
    text = {"calibration": [text_file(folder)], "samples": 8, "length": 64}
    options = api.Options(engine=["vllm"], **text, **OPTIONS.get(model_type, {}))
    result = api.quantize(small_model(model_type, folder), format, options, store=folder / "store")
    assert result.status == "published", result.findings
    (manifest,) = (folder / "store").glob("artifacts/load_test/*/manifest.json")
    facts = Store(str(folder / "store")).outcome("load_test", manifest.parent.name).facts
    assert facts["simulated_kl"] <= facts["nearest_kl"]
    return result.engines["vllm"]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("model_type", EMULATED.split())
@pytest.mark.usefixtures("serving_only_the_model")
def test_vllm_agrees(model_type, format, tmp_path):
    assert publish(model_type, format, tmp_path) == "emulated"


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("model_type", BY_CONTRACT.split())
def test_it_meets_the_rules(model_type, format, tmp_path, monkeypatch):
    monkeypatch.delenv("QUANT_PIPELINE_ENGINE_VLLM", raising=False)
    assert publish(model_type, format, tmp_path) == "contract"
