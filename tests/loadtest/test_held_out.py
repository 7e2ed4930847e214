import torch

from quant_pipeline.calibration.baselines import NEAREST, ORIGINAL
from quant_pipeline.calibration.calibrate import calibrate
from quant_pipeline.calibration.codes import BASELINES_FILE, Codes, layer_file
from quant_pipeline.data.dataset import save_tokens
from quant_pipeline.formats import SOURCE
from quant_pipeline.loadtest.held_out import run_held_out
from quant_pipeline.planning.feasibility import make_spec
from quant_pipeline.schema.request import Request
from tests.tiny_models import build_tiny_model


def test_calibration_stores_the_baselines_that_the_load_test_would_compute(tmp_path):
    source, dataset, codes = (tmp_path / name for name in ("model", "dataset", "codes"))
    build_tiny_model("qwen3_moe", source)
    tokens = torch.randint(300, (6, 32), generator=torch.Generator().manual_seed(0))
    save_tokens(dataset, {"held_out": tokens[4:]})
    options = {"format": "nvfp4", "method": "rtn", "kv_cache": "fp8", "engine": ["vllm"]}
    spec = make_spec(Request(model="m", revision="r", **options), source)
    calibrate(source, tokens[:4], spec, codes, "cpu", held_out=tokens[4:])
    undisturbed = (codes / BASELINES_FILE).read_bytes()
    for file in (codes / BASELINES_FILE, layer_file(codes, 1)):
        file.unlink()
    calibrate(source, tokens[:4], spec, codes, "cpu", held_out=tokens[4:])
    assert (codes / BASELINES_FILE).read_bytes() == undisturbed
    # RTN in another plan is another baseline.
    assert not Codes(codes).with_plan(dict.fromkeys(spec.linears, SOURCE)).baselines()

    stored = run_held_out(source, dataset, codes, [], None, "cpu")
    (codes / BASELINES_FILE).unlink()
    computed = run_held_out(source, dataset, codes, [], None, "cpu")
    assert not torch.equal(stored.last[NEAREST], stored.last[ORIGINAL])
    torch.testing.assert_close(vars(stored), vars(computed), rtol=0, atol=0)
