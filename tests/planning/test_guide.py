"""Each recipe in docs/choosing.md is one that the servers take, on their fast kernels."""

import re
import shlex
from pathlib import Path

import pytest

from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.errors import Refusal
from quant_pipeline.models.inventory import take_inventory
from quant_pipeline.planning.feasibility import select
from tests.preflight.rehearsal.helpers import LLAMA_8B, QWEN3_235B, config_only, request

PAGE = (Path(__file__).parents[2] / "docs" / "choosing.md").read_text()
ROWS = re.findall(r"(?m)\| (Dense|Experts) \|[^|]*\| `(--.*?)` \|(.*)\|$", PAGE)
MODELS = {"Dense": LLAMA_8B, "Experts": QWEN3_235B | {"num_experts": 8}}


@pytest.mark.parametrize("kind", MODELS)
def test_every_row(kind, tmp_path):
    folder = config_only(tmp_path, MODELS[kind], num_hidden_layers=2)
    model = read_config(folder), take_inventory(folder)
    rows = [row for row in ROWS if row[0] == kind]
    assert len(rows) > 5
    for _, typed, ruled_out in rows:
        words = shlex.split(typed)
        pairs = [
            (flag[2:].replace("-", "_"), v) for flag, v in zip(words[::2], words[1::2], strict=True)
        ]
        options = dict(pairs) | {"layer": [value for name, value in pairs if name == "layer"]}
        for engine in ("vllm", "sglang", "trtllm"):
            wanted = request(engine=engine, **options)
            if engine in ruled_out:
                with pytest.raises(Refusal):
                    select(wanted, *model)
            else:
                rules = {finding.rule for finding in select(wanted, *model).warnings}
                assert "fast-kernels" not in rules, (typed, engine)
