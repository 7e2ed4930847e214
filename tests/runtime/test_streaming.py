import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from quant_pipeline.errors import Refusal
from quant_pipeline.models.inventory import take_inventory
from quant_pipeline.models.skeleton import load_config, model_class, trusting_remote_code
from quant_pipeline.runtime import arithmetic
from quant_pipeline.runtime.driver import run_model
from quant_pipeline.runtime.evaluation import compare
from quant_pipeline.runtime.layer import Overlay
from quant_pipeline.runtime.streaming import StreamedModel
from tests.tiny_models import ARCHITECTURES, build_tiny_model

# Longer than the sliding windows, so that a layer given another's mask would show.
TOKENS = torch.randint(3, 300, (2, 48), generator=torch.Generator().manual_seed(0))


def streamed(folder):
    model = StreamedModel(folder, "cpu")
    return torch.stack(list(model.log_probabilities(run_model(model, TOKENS))))


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        *((name, {}) for name in ARCHITECTURES),
        ("llama", {"sharded": True}),
        ("qwen3_moe", {"stacked_experts": True}),
    ],
)
def test_streaming_computes_what_the_whole_model_does(tmp_path, architecture, options):
    folder = build_tiny_model(architecture, tmp_path, dtype=torch.float32, **options)
    loader = model_class(load_config(folder))
    whole = loader.from_pretrained(folder, experts_implementation="eager")
    expected = whole(TOKENS).logits.log_softmax(-1)
    torch.testing.assert_close(streamed(folder), expected, atol=1e-3, rtol=0)


def test_what_an_overlay_replaces_is_never_read(tmp_path, monkeypatch):
    model = StreamedModel(build_tiny_model("qwen3_moe", tmp_path, stacked_experts=True), "cpu")
    linears = model.layer(0).linears
    overlay = Overlay({one.weight: torch.ones(one.rows, one.columns) for one in linears})
    read, shapes = model._read, []
    monkeypatch.setattr(model, "_read", lambda infos: shapes.append(infos[0].shape) or read(infos))
    layer = model.layer(0, overlay)
    assert {len(shape) for shape in shapes} == {1}
    assert all(layer.tensor(one.weight).eq(1).all() for one in linears)


def test_a_cpu_without_bfloat16_gives_the_same_predictions(tmp_path, monkeypatch):
    folder = build_tiny_model("llama", tmp_path)
    native = streamed(folder)
    monkeypatch.setattr(arithmetic, "_cpu_multiplies_bfloat16", lambda: False)
    assert compare(native, streamed(folder), TOKENS).kl < 2e-3


def test_the_inventory_needs_only_a_config(tmp_path):
    folder = build_tiny_model("mixtral", tmp_path)
    linears = take_inventory(folder).linears
    (folder / "model.safetensors").unlink()
    assert take_inventory(folder).linears == linears

    block = "model.layers.0.block_sparse_moe"
    assert linears[f"{block}.gate"].kept == "router"
    w1, w2, w3 = (linears[f"{block}.experts.1.w{number}"] for number in (1, 2, 3))
    assert w1.fused == w3.fused != w2.fused
    assert w1.group == w2.group == linears[f"{block}.experts.0.w2"].group


def test_a_missing_tensor_is_named(tmp_path):
    file = build_tiny_model("llama", tmp_path) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    del tensors["model.layers.1.input_layernorm.weight"]
    save_file(tensors, file)
    with pytest.raises(Refusal, match=r"lack model\.layers\.1\.input_layernorm\.weight"):
        streamed(file.parent)


def test_a_models_own_code_runs_only_when_trusted(tmp_path):
    marker = tmp_path / "ran"
    (tmp_path / "own.py").write_text(
        f"open({str(marker)!r}, 'w').close()\n"
        "from transformers import LlamaConfig\n"
        "class Own(LlamaConfig):\n    model_type = 'own'\n"
    )
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(Refusal, match="--trust-remote-code"):
        load_config(tmp_path)
    assert not marker.exists()
    with trusting_remote_code(True):
        assert load_config(tmp_path).model_type == "own"
    assert marker.exists()


def test_quality_of_known_distributions():
    want, got = torch.tensor([0.75, 0.25]).log(), torch.tensor([0.4, 0.6]).log()
    quality = compare([want.expand(3, 2)], [got.expand(3, 2)], torch.zeros(1, 3, dtype=torch.long))
    assert quality.kl == pytest.approx(0.25259, abs=1e-5)
    assert (quality.perplexity, quality.original_perplexity) == pytest.approx((2.5, 4 / 3))
    assert quality.top1_agreement == 0
