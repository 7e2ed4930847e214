import re
from pathlib import Path

from quant_pipeline.engines.contract import Serves, scheme_in
from quant_pipeline.engines.engine import CONTRACTS
from quant_pipeline.formats import FORMATS


def test_the_docs_call_unsupported_just_what_the_contracts_do():
    page = (Path(__file__).parents[2] / "docs" / "engines.md").read_text()
    documented = {
        (engine, layout, format): cell != "unsupported"
        for engine, layout, cells in re.findall(r"(?m)^\| `(\w+)`, ([\w-]+) \| (.*) \|$", page)
        for format, cell in zip(FORMATS, cells.split(" | "), strict=True)
    }
    assert documented == {
        (engine, layout, format): isinstance(
            contract.support(layout, scheme_in(layout, row)), Serves
        )
        for engine, contract in CONTRACTS.items()
        for layout in contract.schemes
        for format, row in FORMATS.items()
    }
