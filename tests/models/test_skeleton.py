import pytest

from quant_pipeline.errors import Refusal
from quant_pipeline.models.skeleton import load_config, trusting_remote_code
from quant_pipeline.planning.feasibility import assess
from tests.preflight.rehearsal.helpers import LLAMA_8B, config_only, request


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "dots1"},
        {"model_type": ["llama"]},
        LLAMA_8B | {"hidden_size": "wide"},
        LLAMA_8B | {"intermediate_size": -1},
        LLAMA_8B | {"num_attention_heads": 0},
        LLAMA_8B | {"hidden_act": "unheard_of"},
        LLAMA_8B | {"dtype": "bfloat17"},
        LLAMA_8B | {"rope_scaling": {"rope_type": "unheard_of"}},
        LLAMA_8B | {"architectures": ["Qwen3MoeForCausalLM"]},
    ],
)
def test_a_config_that_transformers_cannot_build_is_refused(tmp_path, config):
    with pytest.raises(Refusal, match=r"can't build a model from this config.json \(\w+: "):
        assess(request(), config_only(tmp_path, config))


@pytest.mark.parametrize("model_type", ["step3p7", "qwen2_5_vl"])
def test_a_decoders_sizes_count_at_the_top_of_a_multimodal_config(tmp_path, model_type):
    sizes = {"model_type": model_type, "hidden_size": 256, "num_hidden_layers": 4}
    text = load_config(config_only(tmp_path, sizes)).get_text_config()
    assert (text.hidden_size, text.num_hidden_layers) == (256, 4)


def test_a_models_own_code_must_be_there(tmp_path):
    folder = config_only(tmp_path, {"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}})
    with trusting_remote_code(True), pytest.raises(Refusal, match="no Python files"):
        load_config(folder)
