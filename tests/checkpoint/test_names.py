import pytest

from quant_pipeline.checkpoint.names import fused_groups

QKV = "q_proj+k_proj+v_proj"


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [
        ("llama", {"q_proj": QKV, "v_proj": QKV, "o_proj": "o_proj", "g_proj": "g_proj"}),
        ("olmo_hybrid", {"g_proj": QKV, "q_proj": QKV, "v_proj": QKV}),
        ("kimi_linear", dict.fromkeys(("g_proj", "q_a_proj"), "q_a_proj+kv_a_proj_with_mqa")),
        ("opt", {"fc1": "fc1", "fc2": "fc2"}),
        ("aimv2", {"fc3": "fc1", "fc1": "fc1", "fc2": "fc2"}),
        ("mixtral", {"w1": "w1+w3", "w2": "w2", "w3": "w1+w3"}),
        ("deepseek_v32", {"wq_b": "wq_b", "wk": "wk", "weights_proj": "weights_proj"}),
    ],
)
def test_a_group_depends_on_the_siblings_and_the_model(model_type, expected):
    groups = fused_groups((f"a.{leaf}" for leaf in expected), model_type)
    assert groups == {f"a.{leaf}": f"a.{group}" for leaf, group in expected.items()}
