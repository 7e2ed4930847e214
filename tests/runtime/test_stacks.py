"""A layer's experts are read, dequantized and rounded in stacks."""

from pathlib import Path

import pytest
import torch

from quant_pipeline.calibration.codes import LayerCodes
from quant_pipeline.calibration.data_free import quantize_matrices
from quant_pipeline.calibration.job import Job
from quant_pipeline.formats import FORMATS
from quant_pipeline.runtime import stacks
from quant_pipeline.runtime.rtn import rtn_overlay
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.schema.spec import QuantSpec
from tests import standin_gpu
from tests.released_models import release
from tests.tiny_models import build_tiny_model


def experts_weights(model, format="nvfp4a16"):
    """Return the first layer's experts as they are read, as RTN rounds them, and from codes."""
    layer = model.layer(0)
    linears = layer.routed.linears(range(layer.routed.count))
    spec = QuantSpec(format, "rtn", tuple(linear.name for linear in linears), data_free=True)
    fitted = quantize_matrices(Job.for_spec(model, spec, Path()), linears)
    codes = LayerCodes({name: part[name] for part in fitted.candidates for name in part})
    overlay = codes.overlay(None, model.device)
    rounded = rtn_overlay(layer, dict.fromkeys(spec.linears, FORMATS[format]), {})
    layers = (
        layer,
        layer.with_overlay(rounded),
        layer.with_overlay(overlay),
        model.layer(0, overlay),
    )
    return [[one.stacked(product) for product in layer.routed.products] for one in layers]


@pytest.mark.parametrize(
    ("architecture", "options"),
    [("mixtral", {}), ("qwen3_moe", {"stacked_experts": True}), ("gpt_oss", {})],
)
def test_stacks_hold_what_single_matrices_do(tmp_path, monkeypatch, architecture, options):
    model = StreamedModel(build_tiny_model(architecture, tmp_path, **options), "cpu")
    original, *quantized = experts_weights(model)
    for product, stack in zip(model.layer(0).routed.products, original, strict=True):
        singles = [torch.cat([*map(model.matrix, fused)]) for fused in product]
        assert torch.equal(stack, torch.stack(singles))
    monkeypatch.setattr(stacks, "MAX_WEIGHTS_ON_CPU", 1)
    monkeypatch.setattr("quant_pipeline.runtime.lazy.LazyTensors.stack", lambda *_: None)
    _, rounded, *_ = experts_weights(model)
    assert not torch.equal(rounded[0], original[0])
    torch.testing.assert_close(quantized, [rounded] * 3, rtol=0, atol=0)


def test_launches_and_syncs_do_not_grow_with_the_experts(tmp_path):
    def count(experts):
        sizes = {"num_local_experts": experts, "num_hidden_layers": 1}
        source, _ = release(build_tiny_model("qwen3_moe", tmp_path / f"{experts}/model", **sizes))
        with standin_gpu.machine(), standin_gpu.recording() as events:
            (first, _), *_ = experts_weights(StreamedModel(source, "cuda:0"))
        assert len(first) == experts and not events.problems
        return events.launches, events.syncs

    few, many = count(4), count(16)
    assert 0 < many[0] <= few[0] and many[1] <= few[1]
