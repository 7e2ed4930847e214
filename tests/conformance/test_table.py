import json
import os
import subprocess
from pathlib import Path

import pytest

from quant_pipeline.engines.model_classes import TABLE
from tests.conformance.conftest import PYTHON


@pytest.mark.slow
def test_the_table_is_that_of_the_pinned_release(tmp_path):
    if not PYTHON.exists():
        pytest.skip("vLLM is not installed: run `make conformance`")
    subprocess.run(
        [PYTHON, "-m", "tests.conformance.vllm_table", tmp_path / "table.json"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"VLLM_CACHE_ROOT": str(tmp_path), "VLLM_CONFIG_ROOT": str(tmp_path)},
        check=True,
    )
    made, stored = (json.loads(file.read_text()) for file in (tmp_path / "table.json", TABLE))
    assert made == stored, "Run `make vllm-table`, and read what changed."
