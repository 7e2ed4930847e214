import pytest

from tests.preflight.rehearsal.architecture_table import PAGE, row
from tests.tiny_models import ARCHITECTURES, MIXTURES_OF_EXPERTS


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_cell_publishes_as_the_docs_say(tmp_path, architecture):
    line = row(architecture, tmp_path)
    assert "refused" not in line and "failed" not in line
    assert architecture in MIXTURES_OF_EXPERTS or line.count("| all") == 5
    assert line in PAGE.read_text()
