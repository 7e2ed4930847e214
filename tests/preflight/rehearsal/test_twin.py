import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from quant_pipeline.models.inventory import take_inventory
from quant_pipeline.models.shrink import shrink_config
from quant_pipeline.preflight.rehearsal.twin import build_twin
from tests.preflight.rehearsal.helpers import LLAMA_70B, QWEN3_235B, config_only
from tests.preflight.rehearsal.model_types import real_config


def twin_of(folder, config, **changes):
    return build_twin(config_only(folder / "config", config, **changes), folder / "twin")


def test_a_twin_is_small_and_the_same_every_time(tmp_path):
    first, second = (twin_of(tmp_path / name, LLAMA_70B) / "model.safetensors" for name in "ab")
    assert first.stat().st_size < 10**6
    assert first.read_bytes() == second.read_bytes()


def test_a_twin_has_every_layer_type(tmp_path):
    config = {"model_type": "qwen3", "use_sliding_window": True, "max_window_layers": 28}
    twin = AutoConfig.from_pretrained(twin_of(tmp_path, config))
    assert twin.layer_types == ["full_attention", "sliding_attention"]


def test_a_twin_has_the_kinds_of_layer_that_follow_from_the_index(tmp_path):
    twin = AutoModelForCausalLM.from_pretrained(
        twin_of(tmp_path, QWEN3_235B, decoder_sparse_step=3)
    )
    assert [hasattr(layer.mlp, "experts") for layer in twin.model.layers] == [False, False, True]


def test_a_twin_of_kimi_has_the_published_names_even_from_a_config_alone(tmp_path):
    shrink_config(real_config("kimi_k25")).save_pretrained(config := tmp_path / "config")
    twin = build_twin(config, tmp_path / "twin", take_inventory(config))
    names = [name for name in load_file(twin / "model.safetensors") if ".self_attn." in name]
    assert names and all(name.startswith("language_model.model.layers.") for name in names)


@pytest.mark.parametrize("model_type", ["qwen2", "gemma3_text"])
@torch.no_grad()
def test_corruption_shows_in_a_twin(tmp_path, model_type):
    folder = twin_of(tmp_path, {"model_type": model_type}, tie_word_embeddings=True)
    model = AutoModelForCausalLM.from_pretrained(folder)
    ids = AutoTokenizer.from_pretrained(folder)("Any text is read: " * 3, return_tensors="pt")
    before = model(**ids).logits.log_softmax(-1)
    assert (before.argmax(-1) == ids.input_ids).float().mean() < 0.2

    gain = model.model.layers[0].input_layernorm.weight
    assert gain.max() > 3
    gain.copy_(gain.flip(0))
    after = model(**ids).logits.log_softmax(-1)
    assert (before.exp() * (before - after)).sum(-1).mean() > 0.3
