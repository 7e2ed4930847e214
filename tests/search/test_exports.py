"""Mixed plans, through the export and its checks."""

import pytest

from quant_pipeline.checkpoint.files import read_headers
from quant_pipeline.engines.serving import anywhere, layouts_for
from quant_pipeline.errors import Refusal
from quant_pipeline.export.checkpoint import export
from quant_pipeline.models.inventory import take_inventory
from quant_pipeline.planning.bits import bit_range, counted_linears, counted_weights
from quant_pipeline.planning.feasibility import make_spec
from tests.pairs import in_full_matrix


def bits_in_files(folder, inventory):
    names = {linear.name for linear in counted_linears(inventory)}
    size = sum(
        info.end - info.start
        for name, info in read_headers(folder).items()
        if name.rpartition(".")[0] in names and not name.endswith(".bias")
    )
    return 8 * size / counted_weights(inventory)


@pytest.mark.parametrize(
    ("architecture", "format", "engine"),
    [
        ("qwen3_moe", "nvfp4", "trtllm"),
        ("qwen3_moe", "fp8", "vllm"),
        ("qwen3_5", "nvfp4", "transformers"),
        ("llama", "int4_awq", "trtllm"),
        ("llama", "mxfp4", "transformers"),
        *in_full_matrix(
            ("qwen3_moe", "nvfp4", "vllm"),
            ("qwen3_5", "nvfp4", "trtllm"),
            ("qwen3_5", "nvfp4", "vllm"),
            ("llama", "int4_awq", "transformers"),
            ("llama", "mxfp4", "trtllm"),
        ),
    ],
)
def test_the_files_pass_every_check_and_keep_the_budget(case, architecture, format, engine):
    tiny = case(architecture=architecture).under(format=format, engine=[engine])
    inventory = take_inventory(tiny.source)
    budget = sum(bit_range(inventory, tiny.spec)) / 2

    searched, codes = tiny.search(bits=budget)
    request, out = tiny.request(engine=[engine], bits=budget), codes.folder / "export"
    exported = export(
        request,
        tiny.source,
        codes.folder,
        layouts_for(request, anywhere(codes.plan.values(), {}), {}),
        out,
        "cpu",
    )

    assert set(codes.plan.values()) == {format, tiny.spec.wider}
    assert searched.passed and exported.passed, exported.findings
    in_files = bits_in_files(out / exported.facts["layouts"][engine], inventory)
    assert in_files <= budget
    assert in_files == pytest.approx(exported.facts["bits"], abs=0.007)


def test_int4s_least_budget_covers_modelopts_input_scales(case):
    tiny = case().under(format="int4_awq", engine=["trtllm"])
    inventory = take_inventory(tiny.source)
    least = bit_range(inventory, tiny.spec)[0]
    searched, codes = tiny.search(bits=least)
    request, out = tiny.request(engine=["trtllm"], bits=least), codes.folder / "export"
    export(
        request,
        tiny.source,
        codes.folder,
        layouts_for(request, anywhere(codes.plan.values(), {}), {}),
        out,
        "cpu",
    )

    assert searched.passed
    assert least - 0.01 < bits_in_files(out / "modelopt", inventory) <= least


def test_mixed_experts_are_refused_for_the_loader_that_misreads_them(case):
    tiny = case(architecture="qwen3_moe")
    with pytest.raises(Refusal, match="experts"):
        make_spec(tiny.request(engine=["transformers"], bits=6), tiny.source)
