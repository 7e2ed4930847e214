"""`check` never holds a whole layer's experts in float32."""

import pytest

from quant_pipeline.inspector.checkpoint import status
from quant_pipeline.runtime.streaming import StreamedModel
from tests import standin_gpu

SIZES = {"num_hidden_layers": 1, "num_local_experts": 32, "moe_intermediate_size": 1024}


@pytest.mark.slow
@pytest.mark.parametrize(
    "layer", [(), ("experts=none",)], ids=["quantized experts", "experts kept in 3-D tensors"]
)
def test_a_layer_larger_than_the_gpu_is_checked(healthy, layer):
    model = (*SIZES.items(), ("stacked_experts", True))
    made = healthy("fp8_dynamic", architecture="qwen3_moe", model=model, layer=layer)
    size = StreamedModel(made.source, "cpu").layer(0).nbytes
    with standin_gpu.machine(memory=size * 9 // 10) as events:
        findings = made.check(source=True, deep=True, device="cuda:0")
    assert status(findings) == "passed", findings
    assert not events.problems
