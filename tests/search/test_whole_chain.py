"""Mixed plans on the awkward architectures, from the request to the published checkpoint."""

import pytest

from quant_pipeline.api import Options, Refusal, quantize
from tests.pairs import in_full_matrix
from tests.preflight.rehearsal.helpers import text_file
from tests.tiny_models import build_tiny_model

pytestmark = pytest.mark.slow

SERVERS = {"trtllm": "contract", "vllm": "contract"}
EVERY_ENGINE = {"transformers": "ran"} | SERVERS


def run(folder, architecture, format, bits, engines):
    model = build_tiny_model(architecture, folder)
    data = {"calibration": [text_file(model)], "samples": 8, "length": 48}
    return quantize(model, format, Options(bits=bits, engine=list(engines), device="cpu", **data))


@pytest.mark.parametrize(
    ("architecture", "format", "least", "bits", "verdicts"),
    [
        ("qwen3_5", "nvfp4", 6.3, 7.5, EVERY_ENGINE),
        *in_full_matrix(("qwen3_moe", "nvfp4", 4.6, 6, SERVERS)),
        ("qwen3_moe", "fp8", 8.1, 13, EVERY_ENGINE),
    ],
)
def test_a_mixed_plan_is_published(tmp_path, architecture, format, least, bits, verdicts):
    result = run(tmp_path, architecture, format, bits, verdicts)

    assert result.status == "published", result.findings
    assert least < result.bits <= bits
    assert result.engines == verdicts


def test_transformers_is_refused_nvfp4_experts(tmp_path):
    """tests/inspector/test_other_tools.py shows that it does misread them."""
    with pytest.raises(Refusal, match="drops the global scale of nvfp4 experts"):
        run(tmp_path, "qwen3_moe", "nvfp4", 6, EVERY_ENGINE)
