import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from quant_pipeline.calibration.calibrate import calibrate
from quant_pipeline.calibration.methods import GPTQ
from quant_pipeline.calibration.solvers.fitting import fit
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import FORMATS
from quant_pipeline.models.inventory import Linear, take_inventory
from quant_pipeline.schema.spec import QuantSpec
from tests.tiny_models import build_tiny_model

TOKENS = torch.randint(3, 300, (4, 32), generator=torch.Generator().manual_seed(0))
LINEAR = Linear("down_proj", "down_proj", 0, 8, 32, "down_proj", "down_proj", None, "", None)


@pytest.mark.parametrize(
    ("name", "value", "said", "finished"),
    [
        ("model.layers.1.mlp.up_proj.weight", math.nan, "layers.1.mlp.up_proj.weight are NaN", 1),
        ("model.layers.0.input_layernorm.weight", math.inf, "input_layernorm.weight are NaN", 0),
        ("lm_head.weight", -math.inf, "lm_head.weight are NaN", 0),
        ("model.layers.1.mlp.down_proj.weight", 6e4, "layers.1 overflows float16.*bfloat16", 1),
    ],
)
def test_calibration_stops_at_the_first_bad_number(tmp_path, name, value, said, finished):
    model = build_tiny_model("llama", tmp_path / "model", "float16")
    tensors = {key: one.clone() for key, one in load_file(model / "model.safetensors").items()}
    tensors[name][0] = value
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    spec = QuantSpec("nvfp4", "best", tuple(take_inventory(model).linears))
    with pytest.raises(Refusal, match=said):
        calibrate(model, TOKENS, spec, tmp_path / "codes", "cpu")
    assert len(list(tmp_path.glob("codes/layer-*"))) == finished


def fitted(off_diagonal):
    hessian = torch.eye(32)[None]
    hessian[0, 0, 1] = hessian[0, 1, 0] = off_diagonal
    weight = torch.randn(1, 8, 32, generator=torch.Generator().manual_seed(0))
    weights = fit([[LINEAR]], weight, hessian, torch.ones(()), FORMATS["fp8"], GPTQ)
    return weight[0], weights["down_proj"].dequantize()


def test_a_hessian_without_a_factor_gets_more_damping(caplog):
    weight, got = fitted(1.01)
    assert (got - weight).norm() < 0.05 * weight.norm()
    assert "down_proj could not be factored" in caplog.text


def test_a_hessian_that_no_damping_mends_is_refused():
    with pytest.raises(Refusal, match="down_proj has no Cholesky factor"):
        fitted(100.0)
