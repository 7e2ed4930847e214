from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig

from benchmarks.gpu.models import Calibration, RandomModel, llama, random_tokens, write_config
from quant_pipeline.devices.copies import to_device
from quant_pipeline.formats.hadamard import hadamard, rotate
from quant_pipeline.models.inventory import take_inventory
from quant_pipeline.models.shrink import shrink_config
from quant_pipeline.preflight.estimator.counting import counting
from quant_pipeline.preflight.estimator.ledger import Ledger
from quant_pipeline.preflight.estimator.machines import GPUS
from quant_pipeline.preflight.estimator.whole_run import Run, passes_on, project
from quant_pipeline.schema.spec import QuantSpec
from tests.preflight.rehearsal.helpers import LLAMA_8B, LLAMA_70B, QWEN3_235B, config_only
from tests.tiny_models import example_config

H100 = GPUS["h100"]
DEEPSEEK_V3 = {"model_type": "deepseek_v3", "dtype": "bfloat16"}


def recipe_for(folder, format="nvfp4", method="best", **options):
    linears = take_inventory(folder).linears
    chosen = tuple(name for name, one in linears.items() if not one.kept)
    return QuantSpec(format, method, chosen, int4_group=32, **options)


def projected(folder, config, method):
    spec = recipe_for(config_only(folder, config), method=method)
    weights = sum(one.rows * one.columns for one in take_inventory(folder).linears.values())
    run = Run(spec, 256, 2048, 16, int(0.8 * weights), has_embedded_engine=config is LLAMA_8B)
    return project(H100, folder, run)


def test_a_known_piece_of_work_is_counted_exactly():
    ledger, size = Ledger(H100), 2 * 4096**2
    with counting(ledger, experts=1):
        host = torch.empty(4096, 4096, dtype=torch.bfloat16)
        with ledger.apart() as pageable:
            x = host.to("meta")
        with ledger.apart() as pinned:
            to_device(host, "meta")
        with ledger.apart() as product, ledger.repeated(10):
            kept = x @ x.T
    assert (pageable.copied_bytes, pinned.copied_bytes) == (size, size)
    assert pageable.seconds == pytest.approx(size / H100.pageable, rel=0.01)
    assert pinned.seconds == pytest.approx(
        size / H100.pinned + 2 * size / H100.host_elementwise, rel=0.01
    )
    assert (product.operations, product.peak_bytes) == (10 * 2 * 4096**3, size + 10 * kept.nbytes)


def test_a_rotation_that_is_first_made_while_counting_has_values():
    hadamard.cache_clear()
    with counting(Ledger(replace(H100, is_gpu=False)), experts=1):
        rotate(torch.empty(4, 64), 64)
    torch.testing.assert_close(rotate(rotate(torch.eye(64), 64), 64), torch.eye(64))


def test_a_tensor_that_was_left_on_the_host_is_an_error():
    with counting(Ledger(H100), experts=1), pytest.raises(RuntimeError, match="two devices"):
        torch.ones(3, device="meta") + torch.ones(3)


@pytest.mark.parametrize("method", ["gptq", "best"])
def test_the_peak_is_what_torch_allocates_for_real(tmp_path, method):
    model = RandomModel(write_config(llama(256, 1024, 4, 2, 512), tmp_path), "cpu")
    tokens, spec = random_tokens(model, 32, 128), recipe_for(tmp_path, method=method)
    with passes_on(replace(H100, is_gpu=False), tmp_path, spec, 128) as passes:
        estimated = passes.calibration(len(tokens)).layer.peak_bytes
    with torch.no_grad(), torch.profiler.profile(profile_memory=True) as profiled:
        Calibration(model, method, tokens).run()
    events = profiled.profiler.kineto_results.events()
    changes = sorted((one.start_ns(), one.nbytes()) for one in events if one.name() == "[memory]")
    real = torch.tensor([size for _, size in changes]).cumsum(0).max().item()
    assert estimated == pytest.approx(real, rel=0.15)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"format": "mxfp4", "rotate": 32, "kv_cache": True, "head": "fp8"}),
        ("qwen3", {"format": "fp8"}),
        ("mixtral", {"format": "mxfp4", "method": "max", "fold": True}),
        ("gemma3_multimodal", {"format": "fp8_block", "method": "rtn", "data_free": True}),
        ("qwen3_5", {"format": "w4a8", "fold": True}),
        ("qwen3_moe", {"format": "int4_awq", "wider": "fp8", "fold": True}),
        ("deepseek_v3", {"wider": "fp8", "fold": True}),
        ("llama4_text", {}),
        ("gpt_oss", {"method": "gptq"}),
    ],
)
def test_every_stage_keeps_its_tensors_on_the_gpu(tmp_path, architecture, options):
    example_config(architecture).save_pretrained(tmp_path)
    run = Run(recipe_for(tmp_path, **options), 256, 256, 16, measured_plans=int("wider" in options))
    costs = project(replace(H100, count=2), tmp_path, run).costs
    assert costs["calibration"].copied_bytes > 0 and costs["load test"].operations > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "features"),
    [
        # Its second layer needs the first one's attention indices.
        ("glm_moe_dsa", {"num_hidden_layers": 2, "indexer_types": ["full", "shared"]}),
        # It has four residual streams, and routes by token id.
        ("deepseek_v4", {"num_hidden_layers": 1, "hc_sinkhorn_iters": 1}),
    ],
)
def test_layers_that_pass_on_more_than_one_hidden_state(tmp_path, architecture, features):
    shrink_config(AutoConfig.for_model(architecture, **features)).save_pretrained(tmp_path)
    run = Run(recipe_for(tmp_path, wider="fp8"), 4, 32, 2, measured_plans=1)
    costs = project(H100, tmp_path, run).costs
    assert all(costs[stage].operations for stage in ("calibration", "search", "export"))


def test_gradients_pass_through_a_router_on_a_cpu(tmp_path):
    example_config("granitemoe").save_pretrained(tmp_path)
    run = Run(recipe_for(tmp_path, method="max"), 4, 32, 2)
    assert project(replace(H100, is_gpu=False), tmp_path, run).costs["calibration"].operations


def test_an_8b_model_meets_its_targets(tmp_path):
    best, gptq = (projected(tmp_path, LLAMA_8B, method) for method in ("best", "gptq"))
    assert best.layer.copied_bytes < 10e9
    assert gptq.seconds < 6 * 60 and gptq.seconds < best.seconds < 12 * 60


@pytest.mark.slow
@pytest.mark.parametrize(
    "config", [LLAMA_70B, QWEN3_235B, DEEPSEEK_V3], ids=["70B", "235B", "671B"]
)
def test_large_models_fit_one_gpu(tmp_path, config):
    projection = projected(tmp_path, config, "best")
    assert 20e9 < projection.peak_bytes < 70e9
    assert config is not LLAMA_70B or projection.seconds < 100 * 60
    assert config is not DEEPSEEK_V3 or projection.seconds < 120 * 60
