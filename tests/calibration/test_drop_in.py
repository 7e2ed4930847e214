"""Unless it is folded, an export keeps the bases that the original's adapters work in."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from quant_pipeline.calibration.calibrate import calibrate
from quant_pipeline.calibration.codes import Codes
from quant_pipeline.engines.engine import parse_engine
from quant_pipeline.export.checkpoint import write_checkpoint
from quant_pipeline.planning.feasibility import make_spec
from quant_pipeline.runtime.arithmetic import NativeArithmetic
from quant_pipeline.schema.request import Request
from tests.tiny_models import build_tiny_model

TOKENS = torch.randint(3, 300, (9, 64), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return build_tiny_model("qwen2", tmp_path_factory.mktemp("qwen2"))


def exported(source, folder, format, **options):
    spec = make_spec(Request(model="tiny", revision="0", format=format, **options), source)
    assert calibrate(source, TOKENS[:8], spec, folder / "codes", "cpu").passed
    codes, engines = Codes(folder / "codes"), [parse_engine("transformers")]
    write_checkpoint(source, codes, "compressed-tensors", engines, folder / "export")
    return folder / "export"


def changed_unquantized_tensors(source, export):
    before, after = (load_file(folder / "model.safetensors") for folder in (source, export))
    unquantized = (name for name in before if not name.endswith("_proj.weight"))
    return [name for name in unquantized if not torch.equal(before[name], after[name])]


@torch.no_grad()
def adapter_outputs(folder):
    """What a seeded low-rank adapter would add to the output of each projection."""
    model, outputs = AutoModelForCausalLM.from_pretrained(folder), []

    def adapt(linear, inputs):
        seeded = torch.Generator().manual_seed(len(outputs))
        outputs.append(inputs[0].float() @ torch.randn(linear.in_features, 4, generator=seeded))

    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(adapt)
    with NativeArithmetic():
        model(TOKENS[8:])
    return torch.stack(outputs).flatten(1)


def adapter_cosines(source, export):
    return torch.cosine_similarity(adapter_outputs(source), adapter_outputs(export))


@pytest.mark.parametrize("format", ["fp8_dynamic", "nvfp4", "mxfp4"])
def test_an_adapter_works_as_well_by_default_as_with_rtn(source, tmp_path, format):
    default = exported(source, tmp_path / "default", format)
    rtn = exported(source, tmp_path / "rtn", format, method="rtn")
    folded = exported(source, tmp_path / "folded", format, method="rtn", fold=True)
    floor = adapter_cosines(source, rtn) - 0.02
    assert (adapter_cosines(source, default) > floor).all()
    assert (adapter_cosines(source, folded) < floor).any()
    assert not changed_unquantized_tensors(source, default)


@pytest.mark.parametrize(
    "format, options, is_folded",
    [
        ("mxfp4", {"method": "max"}, False),
        ("nvfp4", {"method": "gptq", "layer": ["mlp=int4_awq"], "engine": ["vllm"]}, False),
        ("int4_awq", {"method": "max", "fold": False}, False),
        ("int4_awq", {"method": "rtn", "fold": False}, False),
        ("int4_awq", {"method": "rtn"}, True),
        ("fp8", {"method": "gptq", "fold": True}, True),
    ],
)
def test_only_a_fold_changes_an_unquantized_tensor(source, tmp_path, format, options, is_folded):
    export = exported(source, tmp_path, format, **options)
    assert bool(changed_unquantized_tensors(source, export)) == is_folded
