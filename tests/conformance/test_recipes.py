"""The recipes that people deploy, from the request to a published checkpoint that vLLM served."""

from pathlib import Path

import pytest

from quant_pipeline import api
from quant_pipeline.engines.contract import COMPRESSED_TENSORS
from quant_pipeline.formats import ALL, FORMATS
from quant_pipeline.inspector.stored import StoredCheckpoint
from quant_pipeline.schema.request import Options
from tests.conformance.emulation import tiny_model
from tests.conformance.test_emulation import configured, launcher, serving_only_the_model  # noqa: F401
from tests.local_tasks import write_tasks
from tests.pairs import pairs
from tests.preflight.rehearsal.helpers import text_file

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("serving_only_the_model")]

# Wide enough for every kernel's tiles. The dense one's head is tied.
WIDE = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 256}
MODELS = {
    "qwen2": WIDE,
    "qwen2_moe": WIDE | {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256},
}
# The options, and the format that the attention, the routed experts and other MLPs must then have.
# The models take turns, so the order gives the experts' recipes to the model that has experts.
RECIPES = {
    **{name: (name, {}, (name, name, name)) for name in FORMATS if name not in ALL},
    "data-free": ("fp8_dynamic", {"method": "rtn"}, ("fp8_dynamic",) * 3),
    "only experts": (
        "nvfp4",
        {"layer": ["attention=none", "shared_experts=none"]},
        (None, "nvfp4", None),
    ),
    "fp8 attention": (
        "nvfp4",
        {"layer": ["attention=fp8"], "kv_cache": "fp8"},
        ("fp8", "nvfp4", "nvfp4"),
    ),
    "blocks elsewhere": (
        "nvfp4",
        {"layer": ["attention=fp8_block", "shared_experts=fp8_block"]},
        ("fp8_block", "nvfp4", "fp8_block"),
    ),
    "fp8 head": ("nvfp4", {"layer": ["lm_head=fp8"]}, ("nvfp4",) * 3),
}


@pytest.mark.parametrize(("architecture", "recipe"), pairs(MODELS, RECIPES))
def test_it_publishes_and_vllm_agrees(architecture, recipe, tmp_path):
    model = tiny_model(architecture, tmp_path / "model", **MODELS[architecture])
    format, options, (attention, routed, shared) = RECIPES[recipe]
    if architecture == "qwen2":  # A pin that matches no layer of this dense model is refused.
        pins = [pin for pin in options.get("layer", []) if "experts" not in pin]
        options = options | {"layer": pins}
    text = {"calibration": [text_file(tmp_path)], "samples": 8, "length": 64}
    result = api.quantize(model, format, Options(engine=["vllm"], **text, **options))
    assert result.status == "published", result.findings
    assert result.engines == {"vllm": "emulated"}

    stored = StoredCheckpoint(Path(result.checkpoints[COMPRESSED_TENSORS]))
    places = {"self_attn": attention, "shared_expert.": shared, ".mlp.": routed}
    for name in stored.decoder_linears:
        wanted = None if name.endswith("gate") else next(places[p] for p in places if p in name)
        assert (name in stored.known) == bool(wanted), name
        assert not wanted or FORMATS[wanted].is_like(stored.known[name][1]), name
    assert bool(stored.quantized_head) == (recipe == "fp8 head")
    assert not (stored.quantized_head and stored.config["tie_word_embeddings"])


def test_tasks_and_answers_go_through_the_server(tmp_path):
    # The usual cap on answers doesn't fit in this context, and vLLM rejects such a request.
    source = tiny_model("llama", tmp_path / "source", max_position_embeddings=256)
    scored = {"task": "letters,next_letter", "task_path": write_tasks(tmp_path / "tasks", source)}
    quick = {"calibration": text_file(tmp_path), "samples": 8, "length": 64, "method": "rtn"}
    options = Options(engine="vllm", answers=4, task_limit=30, task_chat=False, **scored, **quick)

    result = api.quantize(source, "fp8", options)

    assert result.status == "published", result.findings
    assert "On vllm" in Path(result.report).read_text()
    letters = result.tasks["letters"]
    assert letters["items"] == 30 and letters["original"] == pytest.approx(0.9, abs=0.07)
    assert letters["recovery"] > 0.8
    assert 0 < result.answers["quantized"]["tokens"] <= result.answers["most_tokens"] < 256
