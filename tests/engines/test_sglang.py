"""What is planned for SGLang. tests/conformance/test_sglang_loader.py shows why it is needed."""

import pytest
from transformers import AutoConfig

from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.engines.contract import COMPRESSED_TENSORS, MODELOPT
from quant_pipeline.engines.serving import refuse_unservable
from quant_pipeline.errors import Refusal
from quant_pipeline.models.inventory import take_inventory
from quant_pipeline.planning.feasibility import select
from quant_pipeline.search.space import Space
from tests.conformance.released_models import CONFIGS
from tests.preflight.rehearsal.helpers import request


@pytest.fixture
def plan(tmp_path):
    def choose(model, format, config=(), **options):
        AutoConfig.for_model(model, **CONFIGS[model] | dict(config)).save_pretrained(tmp_path)
        inventory = take_inventory(tmp_path)
        wanted = request(format, **{"engine": "sglang"} | options)
        return select(wanted, read_config(tmp_path), inventory), inventory

    return choose


def test_shared_experts_that_would_be_fused_in_another_format_are_refused(plan):
    with pytest.raises(Refusal, match="shared experts as more routed experts"):
        plan("glm4_moe", "fp8_dynamic", layer=["shared_experts=none"])


@pytest.mark.parametrize(("experts", "layout"), [(4, COMPRESSED_TENSORS), (256, MODELOPT)])
def test_deepseek_gets_the_layout_in_which_sglang_notices_the_difference(plan, experts, layout):
    config = {"n_routed_experts": experts}
    selection, _ = plan("deepseek_v3", "nvfp4", config, layer=["shared_experts=fp8"])
    assert selection.layouts == {"sglang": layout}
    assert "absorbed" in selection.unquantized["model.layers.0.self_attn.kv_b_proj"]


@pytest.mark.parametrize(("engine", "is_tied"), [("sglang", True), ("vllm", False)])
def test_the_search_moves_fused_experts_together(plan, engine, is_tied):
    selection, inventory = plan("glm4_moe", "nvfp4", engine=engine, bits=6)
    widened = Space(inventory, selection.spec).widening({"model.layers.1.mlp.experts"})
    assert widened["model.layers.1.mlp.experts.0.up_proj"] == "fp8"
    assert (widened["model.layers.1.mlp.shared_experts.up_proj"] == "fp8") == is_tied


def test_pinning_the_shared_experts_pins_the_routed_ones_for_the_search(plan):
    selection, _ = plan("glm4_moe", "nvfp4", layer=["shared_experts=nvfp4"], bits=5)
    assert not any("experts" in name for name in selection.spec.searched)


def config_of(name, **values):
    return {"architectures": [name], **values}


MIMO = config_of("MiMoV2FlashForCausalLM", auto_map={})


@pytest.mark.parametrize(
    ("config", "reason", "cure"),
    [
        (config_of("Cohere2VisionForConditionalGeneration"), "has experts", {"num_experts": 8}),
        (config_of("LongcatFlashForCausalLM"), "rope_scaling", {"rope_scaling": {"type": "yarn"}}),
        (config_of("MiMoV2FlashForCausalLM"), "doesn't name", MIMO),
    ],
)
def test_a_model_that_sglang_cannot_build_is_refused(config, reason, cure):
    wanted = request("fp8_dynamic", engine="sglang", trust_remote_code=True)
    with pytest.raises(Refusal, match=reason):
        refuse_unservable(wanted, config)
    refuse_unservable(wanted, config | cure)


def test_a_config_that_sglang_reads_only_with_its_code_needs_trust():
    with pytest.raises(Refusal, match="own code") as refused:
        refuse_unservable(request("fp8_dynamic", engine="sglang"), MIMO)
    assert "--trust-remote-code" in refused.value.fix
