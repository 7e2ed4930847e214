from dataclasses import replace

import pytest
import torch

from quant_pipeline.calibration.folding.tracing import Tracer, trace
from quant_pipeline.runtime.streaming import StreamedModel
from tests.tiny_models import build_tiny_model


def tracer_for(architecture, folder):
    model = StreamedModel(build_tiny_model(architecture, folder), "cpu")
    return Tracer(model)


def probe(tracer):
    (batch,) = tracer.model.embed(torch.arange(3, 35)[None])
    return replace(batch, hidden=torch.randn(batch.hidden.shape, generator=torch.manual_seed(0)))


def first_layer(architecture, folder):
    tracer = tracer_for(architecture, folder)
    wiring = tracer.wiring(tracer.model.layer(0), probe(tracer))
    return wiring, {link.producer.removeprefix("model.layers.0."): link for link in wiring.links}


def leaves(names):
    return [name.rpartition(".")[2] for name in names]


def test_llama(tmp_path):
    wiring, links = first_layer("llama", tmp_path)
    assert [leaves(group) for group in wiring.inputs] == [
        ["q_proj", "k_proj", "v_proj"],
        ["o_proj"],
        ["gate_proj", "up_proj"],
        ["down_proj"],
    ]
    assert leaves(wiring.writers) == ["o_proj", "down_proj"]
    assert sorted(leaves(links)) == [
        "input_layernorm",
        "post_attention_layernorm",
        "up_proj",
        "v_proj",
    ]


def test_qwen3_5s_norm_has_an_offset_and_four_readers(tmp_path):
    link = first_layer("qwen3_5", tmp_path)[1]["input_layernorm"]
    assert link.gain_offset == 1
    assert sorted(leaves(link.readers)) == ["in_proj_a", "in_proj_b", "in_proj_qkv", "in_proj_z"]


def test_a_router_reads_the_norm_that_its_experts_do(tmp_path):
    _, links = first_layer("qwen3_moe", tmp_path)
    assert "model.layers.0.mlp.gate" in links["post_attention_layernorm"].readers
    assert links["mlp.experts.2.up_proj"].readers == ("model.layers.0.mlp.experts.2.down_proj",)


def test_norms_that_feed_the_residual_stream_take_no_fold(tmp_path):
    wiring, links = first_layer("gemma3", tmp_path)
    assert not wiring.writers
    assert "pre_feedforward_layernorm" in links
    assert not links.keys() & {"post_attention_layernorm", "self_attn.q_norm"}


@pytest.mark.parametrize("architecture", ["mixtral", "qwen3_5_multimodal"])
def test_a_renumbered_wiring_is_what_tracing_would_find(tmp_path, architecture):
    tracer = tracer_for(architecture, tmp_path)
    layer = tracer.model.layer(1)
    assert tracer.wiring(layer, probe(tracer)) == trace(layer, probe(tracer), 32)
