import pytest

from quant_pipeline.formats import ALL
from tests.pairs import pairs
from tests.preflight.rehearsal.architecture_table import PAGE, cell, engines_for, listed
from tests.tiny_models import ARCHITECTURES, MIXTURES_OF_EXPERTS, build_tiny_model

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_docs_list_the_engines_of_every_cell(tmp_path, architecture):
    model = build_tiny_model(architecture, tmp_path, sharded=True)
    cells = [listed(engines_for(model, format)) for format in ALL]
    assert architecture in MIXTURES_OF_EXPERTS or cells == ["all"] * 5
    assert f"| `{architecture}` | {' | '.join(cells)} |" in PAGE.read_text()


@pytest.mark.parametrize(("architecture", "format"), pairs(ARCHITECTURES, ALL))
def test_a_cell_publishes_for_those_engines(tmp_path, architecture, format):
    model = build_tiny_model(architecture, tmp_path, sharded=True)
    assert cell(model, format) == listed(engines_for(model, format))
