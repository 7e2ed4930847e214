import pytest

from quant_pipeline.engines.engine import SERVERS
from quant_pipeline.engines.server import Launch
from quant_pipeline.schema.request import Options
from quant_pipeline.serving.logs import EngineFailure, emulation_gap

WEIGHT_ONLY = "W4A16_NVFP4"


def mix(**algorithms):
    layers = {f"model.layers.0.{part}.x": {"quant_algo": one} for part, one in algorithms.items()}
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


@pytest.mark.parametrize(
    ("experts", "settings", "needs_marlin"),
    [
        (8, {"quant_algo": WEIGHT_ONLY}, True),
        (8, mix(experts=WEIGHT_ONLY, self_attn="NVFP4"), True),
        (8, mix(experts="NVFP4", self_attn=WEIGHT_ONLY), False),
        (8, {"quant_algo": "NVFP4"}, False),
        (0, {"quant_algo": WEIGHT_ONLY}, False),
        (8, None, False),
    ],
)
def test_only_weight_only_nvfp4_experts_are_served_on_marlin(experts, settings, needs_marlin):
    config = {"num_experts": experts, "quantization_config": settings}
    assert ("marlin" in SERVERS["sglang"].serve(Launch("x", Options(), config))) == needs_marlin


def test_a_feature_that_sglang_went_without_does_not_excuse_a_crash():
    missing = "ModuleNotFoundError: No module named 'openai_harmony'"
    log = f"OpenAI Responses API disabled: init failed ({missing})\nValueError: bad scales"
    assert emulation_gap("sglang", EngineFailure("it exited", log)) is None
    assert emulation_gap("sglang", EngineFailure("it exited", missing))
