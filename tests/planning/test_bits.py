import subprocess
import sys
from dataclasses import replace

import pytest

from quant_pipeline.errors import Refusal
from quant_pipeline.models.inventory import take_inventory
from quant_pipeline.planning.bits import (
    bit_range,
    refuse_budget_out_of_range,
    refuse_impossible_budget,
)
from tests.search.conftest import case  # noqa: F401


@pytest.mark.parametrize(
    ("format", "bits", "named"),
    [
        ("nvfp4", 4, "from 4.5 to 8,"),
        ("nvfp4", 55, "from 4.5 to 8,"),
        ("nvfp4", 4.4999999, "4.4999999 is impossible"),
        ("nvfp4", float("nan"), "from 4.5 to 8,"),
        ("mxfp4", 4.2, "from 4.25 to 8.25,"),
        ("fp8", 5.5, "from 8 to 16,"),
        ("int4_awq", 4, "from 4.125 to 8,"),
    ],
)
def test_an_impossible_budget_is_refused_with_the_range(format, bits, named):
    with pytest.raises(Refusal, match=named):
        refuse_impossible_budget(format, bits)


@pytest.mark.parametrize("bits", [4.5, 8])
def test_the_ends_of_the_range_can_be_asked_for(case, bits):  # noqa: F811
    tiny = case()
    refuse_impossible_budget("nvfp4", bits)
    refuse_budget_out_of_range(take_inventory(tiny.source), tiny.spec, bits)
    assert tiny.search(bits=bits)[0].passed


def test_the_model_sets_the_maximum(case):  # noqa: F811
    with pytest.raises(Refusal, match=r"from 4\.5 to 8,"):
        refuse_budget_out_of_range(take_inventory(case().source), case().spec, 8.5)


def test_excluded_layers_raise_both_ends(case):  # noqa: F811
    inventory, spec = take_inventory(case().source), case().spec
    first_layer = tuple(name for name in spec.linears if ".0." in name)
    half = replace(spec, linears=first_layer)

    assert bit_range(inventory, half) == (10.25, 12)
    with pytest.raises(Refusal, match=r"minimum of 10\.25"):
        refuse_budget_out_of_range(inventory, half, 6)
    refuse_impossible_budget("nvfp4", 11)
    refuse_budget_out_of_range(inventory, half, 11)


def test_refusing_imports_no_torch():
    code = "import sys, quant_pipeline.planning.bits; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
