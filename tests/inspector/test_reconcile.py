"""Config, index and files disagree in each way, in a source and in a checkpoint."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from quant_pipeline.checkpoint.files import read_config, tensor_names
from quant_pipeline.checkpoint.weight_files import INDEX, SINGLE
from quant_pipeline.engines.contract import COMPRESSED_TENSORS
from quant_pipeline.engines.engine import parse_engine
from quant_pipeline.errors import Refusal
from quant_pipeline.export.checkpoint import write_checkpoint
from quant_pipeline.planning.feasibility import assess
from tests.inspector.helpers import Checkpoint, caught, errors, flatten

NORM, FIRST, SECOND = "model.norm.weight", "first.safetensors", "second.safetensors"
BIAS, MTP = "model.layers.0.mlp.up_proj.bias", "model.layers.2.enorm.weight"


def ones(*shape):
    return torch.ones(*shape, dtype=torch.bfloat16)


def config(**changes):
    def edit(made):
        with made.json() as content:
            content |= changes

    return edit


def tensors(added=(), dropped="nothing"):
    def edit(made):
        with made.tensors() as held:
            held |= dict(added)
            for name in [name for name in held if dropped in name]:
                del held[name]

    return edit


def sharded(places=(), second=()):
    """The final norm gets a shard of its own. `places` then changes the index."""

    def edit(made):
        held = load_file(made.folder / SINGLE)
        save_file({NORM: held.pop(NORM)} | dict(second), made.folder / SECOND)
        save_file(held, made.folder / FIRST)
        (made.folder / SINGLE).unlink()
        listed = dict.fromkeys(held, FIRST) | {NORM: SECOND} | dict(places)
        listed = {name: file for name, file in listed.items() if file}
        (made.folder / INDEX).write_text(json.dumps({"weight_map": listed}))

    return edit


def unlisted_mtp(made):
    config(num_nextn_predict_layers=1)(made)
    save_file({MTP: ones(128), "notes": ones(1)}, made.folder / "extra.safetensors")


OTHER = "model.layers.0.input_layernorm.weight"
# The model, the fault, what a finding names, and its severity. An error refuses a source.
FAULTS = {
    "promised biases": ("llama", config(attention_bias=True), "_proj.bias", "error"),
    "biases of the class": ("qwen2", tensors(dropped=".bias"), "_proj.bias", "error"),
    "promised head": ("qwen2", config(tie_word_embeddings=False), "lm_head", "error"),
    "promised layer": ("llama", config(num_hidden_layers=3), "layers.2", "error"),
    "promised expert": ("qwen3_moe", tensors(dropped="experts.3."), "expert", "error"),
    "promised encoder": ("qwen3_5_multimodal", tensors(dropped="visual"), "vis", "error"),
    "promised MTP": ("llama", config(num_nextn_predict_layers=1), "mtp", "warning"),
    "vocabulary": ("llama", config(vocab_size=384), "lm_head", "error"),
    "width": ("llama", config(intermediate_size=512), "down_proj", "error"),
    "denied bias": ("llama", tensors({BIAS: ones(256)}), BIAS, "warning"),
    "denied layer": ("llama", config(num_hidden_layers=1), "layers.1", "error"),
    "denied expert": ("qwen3_moe", config(num_local_experts=3), "experts.3", "error"),
    "no class": ("llama", config(architectures=None), "architectures", "warning"),
    "absent tensor": ("llama", sharded({"ghost": FIRST}), "ghost", "error"),
    "absent shard": ("llama", sharded({"ghost": "gone.safetensors"}), "gone", "error"),
    "wrong shard": ("llama", sharded({OTHER: SECOND}), OTHER, "warning"),
    "unlisted tensor": ("llama", sharded({OTHER: None}), OTHER, "warning"),
    "two shards": ("llama", sharded(second={OTHER: ones(128)}), OTHER, "warning"),
    "unlisted file": ("llama", unlisted_mtp, "extra.safetensors", "warning"),
}


@pytest.fixture
def both(checkpoint, tmp_path):
    """A checkpoint and its source, either of which may be edited."""

    def copy(architecture="llama"):
        made = checkpoint("fp8", architecture=architecture)
        source = shutil.copytree(made.source, tmp_path / "source")
        return replace(made, source=source), Checkpoint(source, source)

    return copy


def exported(made):
    engines = [parse_engine("vllm")]
    write_checkpoint(made.source, made.codes, COMPRESSED_TENSORS, engines, made.folder)
    assert not errors(flatten(made.asset_checks()))
    return made.folder


@pytest.mark.parametrize("fault", FAULTS)
def test_a_disagreement_is_named_in_a_checkpoint_and_in_a_source(both, fault):
    architecture, plant, subject, severity = FAULTS[fault]
    made, source = both(architecture)
    assert not assess(made.request, made.source).findings and not made.check()
    plant(made)
    plant(source)

    assert any(subject in one.subject and one.severity == severity for one in made.check())
    if severity == "error":
        with pytest.raises(Refusal, match=subject):
            assess(made.request, made.source)
    else:
        assert any(subject in one.subject for one in assess(made.request, made.source).findings)


def test_a_class_of_another_family_is_an_error(both):
    made, source = both()
    config(architectures=["LlamaModelWithANewName"])(made)
    assert not errors(made.check())
    for folder in (made, source):
        config(architectures=["Qwen2ForCausalLM"])(folder)
    assert "model_type" in caught(made.check(), "config-kept", "architectures").message
    with pytest.raises(Refusal, match="can't build"):
        assess(made.request, made.source)


def test_copies_that_differ_are_an_error(both):
    made, _ = both()
    sharded(second={OTHER: ones(128)})(made)
    assert "differ" in caught(made.check(), "weights-kept", OTHER).message


def test_an_export_holds_the_unlisted_mtp_layer_and_names_its_class(both):
    made, source = both()
    unlisted_mtp(source)
    config(architectures=None)(source)
    caught(made.check(source=True), "weights-kept", MTP)

    folder = exported(made)
    assert MTP in tensor_names(folder) and "notes" not in tensor_names(folder)
    assert read_config(folder)["architectures"] == ["LlamaForCausalLM"]


def test_a_head_of_its_own_under_a_tied_config(both):
    made, source = both("qwen2")
    tensors({"lm_head.weight": ones(320, 128)})(source)
    caught(made.check(source=True), "weights-kept", "lm_head")

    assert read_config(exported(made))["tie_word_embeddings"] is False
    config(tie_word_embeddings=True)(made)
    caught(made.check("vllm"), "config-kept", "lm_head", "warning")
    caught(made.check("sglang"), "config-kept", "lm_head")


def test_a_head_that_repeats_the_embeddings_may_be_left_out(both):
    made, source = both("qwen2")
    with source.tensors() as held:
        held["lm_head.weight"] = held["model.embed_tokens.weight"].clone()
    assert not made.check(source=True)
    assert read_config(exported(made))["tie_word_embeddings"] is True


def test_a_head_that_a_tied_source_never_had(both):
    made, _ = both("qwen2")
    with made.tensors() as held:
        held["lm_head.weight"] = held["model.embed_tokens.weight"].flip(0)
    caught(made.check(source=True), "answers-agree", "logits")
