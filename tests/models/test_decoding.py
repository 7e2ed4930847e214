"""A source that is quantized already reads as the model that it stands for."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from quant_pipeline.checkpoint.encoded import plain_headers, refuse_undecodable
from quant_pipeline.engines.contract import COMPRESSED_TENSORS, MODELOPT
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import FORMATS
from quant_pipeline.inspector.numbers.simulation import as_unquantized
from quant_pipeline.inspector.stored import StoredCheckpoint
from quant_pipeline.models.decoding import read_plain, read_plain_stack
from quant_pipeline.models.source import Source
from tests.loadtest.exports import make_export
from tests.released_models import BLOCK_FP8, as_deepseek_v3, as_deepseek_v4, as_gpt_oss, release
from tests.tiny_models import build_tiny_model

# 192 rows make a whole block and a partial one, and would also make two of 96.
RELEASES = {
    "partial blocks": ("llama", {"intermediate_size": 192}, as_deepseek_v3, BLOCK_FP8),
    "stacked": ("qwen3_moe", {"stacked_experts": True}, as_deepseek_v3, BLOCK_FP8),
    "fp4 experts": ("deepseek_v4", {}, as_deepseek_v4, BLOCK_FP8),
    "gpt-oss": ("gpt_oss", {}, as_gpt_oss, {"quant_method": "mxfp4"}),
}


def decoded_tensors(folder):
    return {name: read_plain(info) for name, info in plain_headers(folder).items()}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return build_tiny_model("llama", tmp_path_factory.mktemp("wide"), num_key_value_heads=4)


@pytest.mark.parametrize("case", RELEASES)
def test_a_makers_release_decodes_to_its_values(tmp_path, case):
    architecture, options, encode, config = RELEASES[case]
    source = build_tiny_model(architecture, tmp_path / "source", **options)
    released, decoded = release(source, encode, config)
    torch.testing.assert_close(
        decoded_tensors(released), load_file(decoded / "model.safetensors"), rtol=0, atol=0
    )
    ours, plain = Source(released), Source(decoded)
    assert ours.inventory.linears == plain.inventory.linears and not ours.inventory.unloaded
    assert all(
        torch.equal(ours.matrix(x), plain.matrix(x)) for x in ours.inventory.linears.values()
    )


@pytest.mark.parametrize("case", ["partial blocks", "gpt-oss"])
def test_transformers_reads_a_release_alike(tmp_path, case):
    architecture, options, encode, config = RELEASES[case]
    options = options if case == "gpt-oss" else {"num_key_value_heads": 4}
    released, _ = release(build_tiny_model(architecture, tmp_path / "a", **options), encode, config)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(released).state_dict()
    ours = Source(released).read("")
    torch.testing.assert_close(ours, {name: theirs[name] for name in ours}, rtol=2**-7, atol=0)


@pytest.mark.parametrize("layout", [COMPRESSED_TENSORS, MODELOPT])
@pytest.mark.parametrize("format", FORMATS)
def test_both_layouts_decode_as_the_checks_read_them(wide, tmp_path, format, layout):
    folder = make_export(wide, tmp_path, format, layout).checkpoint
    theirs = as_unquantized(StoredCheckpoint(folder))
    expected = {name: theirs[name].bfloat16() for name in theirs}
    torch.testing.assert_close(decoded_tensors(folder), expected, rtol=0, atol=0)
    names, headers = [f"model.layers.{n}.mlp.up_proj.weight" for n in (0, 1)], plain_headers(folder)
    stack = read_plain_stack([headers[name] for name in names])
    assert torch.equal(stack, torch.stack([expected[name] for name in names]))


def test_int4_beside_fp8_is_not_taken_for_two_widths(wide, tmp_path):
    folder = make_export(wide, tmp_path, "int4_awq", layer=["attention=fp8"]).checkpoint
    theirs = as_unquantized(StoredCheckpoint(folder))
    assert all(torch.equal(t, theirs[name].to(t)) for name, t in decoded_tensors(folder).items())


@pytest.mark.parametrize(
    ("declared", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "by bitsandbytes"),
        ({"quant_method": "gptq", "bits": "four"}, "can't be read"),
        ({"quant_method": "gptq", "bits": 3, "group_size": 128}, "3 bits"),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, "the gemv packing"),
        ({"bits": 4}, "an unnamed method"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "transform_config"),
    ],
)
def test_other_methods_are_refused(declared, words):
    with pytest.raises(Refusal, match=words):
        refuse_undecodable("m", {"quantization_config": declared}, [])


def test_codes_without_their_scale_are_refused(wide, tmp_path):
    released, _ = release(build_tiny_model("llama", tmp_path / "source"))
    tensors = {k: v.clone() for k, v in load_file(released / "model.safetensors").items()}
    del tensors["model.layers.1.mlp.up_proj.weight_scale_inv"]
    save_file(tensors, released / "model.safetensors")
    with pytest.raises(Refusal, match=r"up_proj\.weight is F8_E4M3, and the files hold no scale"):
        plain_headers(released)


def test_a_left_over_config_is_refused(tmp_path):
    source = build_tiny_model("llama", tmp_path)
    (source / "hf_quant_config.json").write_text(json.dumps({"quantization": {}}))
    with pytest.raises(Refusal, match="no tensor has a scale"):
        plain_headers(source)
