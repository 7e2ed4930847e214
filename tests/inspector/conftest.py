import shutil
from functools import cache

import pytest
import torch

from quant_pipeline.calibration.calibrate import calibrate
from quant_pipeline.calibration.codes import Codes
from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.engines.engine import parse_engine
from quant_pipeline.engines.serving import anywhere, layout_for
from quant_pipeline.export.checkpoint import write_checkpoint
from quant_pipeline.planning.feasibility import make_spec
from quant_pipeline.schema.request import Request
from tests.inspector.helpers import Checkpoint
from tests.tiny_models import build_tiny_model

TOKENS = torch.randint(3, 320, (4, 48), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="session")
def healthy(tmp_path_factory):
    """Our own export of a tiny model, made once for each set of arguments."""

    @cache
    def make(format, engine="vllm", architecture="llama", model=(), method="rtn", **options):
        folder = tmp_path_factory.mktemp("healthy")
        source = build_tiny_model(architecture, folder / "source", **dict(model))
        request = Request(
            model="tiny", revision="0", format=format, engine=[engine], method=method, **options
        )
        outcome = calibrate(source, TOKENS, make_spec(request, source), folder / "codes", "cpu")
        assert outcome.passed, outcome.findings
        codes, layout = (
            Codes(folder / "codes"),
            layout_for(engine, anywhere({format}, read_config(source)), read_config(source)),
        )
        write_checkpoint(source, codes, layout, [parse_engine(engine)], folder / layout)
        return Checkpoint(folder / layout, source, request, codes, outcome.facts)

    return make


@pytest.fixture
def checkpoint(healthy, tmp_path):
    """A copy of a healthy checkpoint, to plant a fault in."""

    def copy(*arguments, **options):
        made = healthy(*arguments, **options)
        folder = shutil.copytree(made.folder, tmp_path / made.folder.name)
        return Checkpoint(folder, made.source, made.request, made.codes, made.facts)

    return copy
