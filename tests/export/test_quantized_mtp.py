"""`--layer mtp=FORMAT`, from the plan to the files."""

import pytest
from safetensors.torch import load_file, save_file

from quant_pipeline.calibration.codes import Codes
from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.engines.contract import COMPRESSED_TENSORS, MODELOPT
from quant_pipeline.engines.engine import parse_engine
from quant_pipeline.errors import Refusal
from quant_pipeline.export.checks import check_export
from quant_pipeline.inspector.stored import StoredCheckpoint
from quant_pipeline.models.inventory import take_inventory
from quant_pipeline.planning.feasibility import make_spec, select
from quant_pipeline.preflight.mistakes import refuse_mistaken_patterns
from quant_pipeline.preflight.rehearsal.rehearse import rehearse
from quant_pipeline.schema.request import Request
from tests.loadtest.exports import make_export, scale_weights
from tests.mtp_models import build_drafting_model
from tests.pairs import in_full_matrix
from tests.tiny_models import build_tiny_model


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return {
        name: build_drafting_model(name, tmp_path_factory.mktemp(name))
        for name in ("glm4_moe", "qwen3_5_moe")
    }


def request(*layer, format="fp8", engine="vllm", **options):
    options |= {"engine": [engine], "layer": [*layer]}
    return Request(model="m", revision="r", format=format, **options)


def errors(export):
    readers = {export.checkpoint: [*map(parse_engine, export.request.engine)]}
    checks = check_export(export.request, export.source, Codes(export.codes), readers, "cpu")
    return [f for findings in checks.values() for f in findings if f.severity == "error"]


def test_pins_select_within_the_mtp_layer_and_leave_the_decoder_alone(sources):
    pins = ("mtp=fp8", "mtp.experts=nvfp4", "mtp.layers.0.self_attn.k_proj=none")
    spec = make_spec(request(*pins, exclude=["mtp.*.shared_experts"]), sources["glm4_moe"])
    assert spec.mtp == {"self_attn.o_proj": "fp8", "mlp.experts": "nvfp4"}
    assert spec.formats == {"fp8"} and not spec.pinned
    assert "mtp" not in make_spec(request("mtp=none"), sources["glm4_moe"]).as_json()


def test_a_config_alone_plans_the_same(sources, tmp_path):
    (tmp_path / "config.json").write_bytes((sources["glm4_moe"] / "config.json").read_bytes())
    specs = [make_spec(request("mtp=fp8"), folder) for folder in (tmp_path, sources["glm4_moe"])]
    assert specs[0].mtp == specs[1].mtp != {}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (request("mtp=fp8", engine="trtllm"), "quantized MTP layer"),
        (request("mtp.experts=fp8", engine="sglang"), "shared experts"),
    ],
)
def test_an_engine_that_cannot_load_it_refuses(sources, options, cause):
    source = sources["glm4_moe"]
    with pytest.raises(Refusal, match=cause):
        select(options, read_config(source), take_inventory(source))


@pytest.mark.parametrize(
    ("model", "pin", "cause"),
    [
        ("llama", "mtp=fp8", "hold no MTP layer"),
        ("qwen3_5_multimodal", "mtp=fp8", "design"),
        ("glm4_moe", "mtp.in_proj=fp8", "no such linear layer"),
    ],
)
def test_a_pin_that_would_do_nothing_is_refused(sources, model, pin, cause, tmp_path):
    source = sources.get(model) or build_tiny_model(model, tmp_path)
    with pytest.raises(Refusal, match=cause):
        refuse_mistaken_patterns(request(pin), {"layer"}, source)


@pytest.mark.parametrize(
    ("model", "block", "layout", "format", "method"),
    [
        ("glm4_moe", "model.layers.2", COMPRESSED_TENSORS, "fp8_dynamic", "rtn"),
        ("qwen3_5_moe", "mtp.layers.0", MODELOPT, "fp8", "gptq"),
    ],
)
def test_it_is_written_declared_and_checked(
    sources, model, block, layout, format, method, tmp_path
):
    options = {
        "engine": ["vllm"],
        "method": method,
        "layer": [f"mtp={format}", "mtp.experts=nvfp4a16"],
    }
    export = make_export(sources[model], tmp_path, format, layout, **options)
    stored = StoredCheckpoint(export.checkpoint).known
    assert stored[f"{block}.mlp.experts.3.down_proj"][1].weights.element.bits == 4
    assert stored[f"{block}.self_attn.o_proj"][1].weights.element.bits == 8
    assert errors(export) == []
    outcome = export.load_test(tmp_path / "logs")
    assert outcome.passed and outcome.facts["draft_agreement"] > 0.3

    damaged = export.damaged(tmp_path / "damaged", scale_weights(f"{block}.self_attn.o_proj", 2))
    assert [error.subject for error in errors(damaged)] == [f"{block}.self_attn.o_proj"]
    assert not damaged.load_test(tmp_path / "logs").passed


def test_a_block_of_other_dimensions_is_refused_before_calibration(tmp_path):
    file = build_drafting_model("glm4_moe", tmp_path / "source") / "model.safetensors"
    tensors, name = load_file(file), "model.layers.2.mlp.shared_experts.up_proj.weight"
    file.unlink()
    save_file(tensors | {name: tensors[name].repeat(2, 1)}, file)
    with pytest.raises(Refusal, match="other dimensions"):
        make_export(file.parent, tmp_path, "fp8", engine=["vllm"], layer=["mtp=fp8"])
    assert not (tmp_path / "candidates").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("qwen3_5_moe", {"bits": 6.0}),
        *in_full_matrix(("glm4_moe", {"method": "max", "engine": "sglang"})),
    ],
)
def test_the_rehearsal_quantizes_the_twins(sources, model, options, tmp_path):
    outcome = rehearse(
        request("mtp=nvfp4", format="nvfp4", **options), sources[model], tmp_path, "cpu"
    )
    assert outcome.passed and outcome.facts["recipe"]["mtp"], outcome.findings
