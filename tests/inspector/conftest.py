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
    """Our own export of a tiny model. Don't modify it: use `checkpoint` to get a copy.

    Each source, calibration and export is made once, however its arguments are spelled. Engines
    that lead to the same quantization spec share one calibration.
    """

    @cache
    def source_of(architecture, model):
        return build_tiny_model(architecture, tmp_path_factory.mktemp("source"), **dict(model))

    @cache
    def calibrated(source, spec):
        folder = tmp_path_factory.mktemp("calibration") / "codes"
        outcome = calibrate(source, TOKENS, spec, folder, "cpu")
        assert outcome.passed, outcome.findings
        return Codes(folder), outcome.facts

    @cache
    def exported(source, format, engine, method, **options):
        request = Request(
            model="tiny", revision="0", format=format, engine=[engine], method=method, **options
        )
        codes, facts = calibrated(source, make_spec(request, source))
        config = read_config(source)
        layout = layout_for(engine, anywhere({format}, config), config)
        folder = tmp_path_factory.mktemp("healthy") / layout
        write_checkpoint(source, codes, layout, [parse_engine(engine)], folder)
        return Checkpoint(folder, source, request, codes, facts)

    def make(format, engine="vllm", architecture="llama", model=(), method="rtn", **options):
        return exported(source_of(architecture, model), format, engine, method, **options)

    return make


@pytest.fixture
def checkpoint(healthy, tmp_path):
    """A copy of a healthy checkpoint, to plant a fault in."""

    def copy(*arguments, **options):
        made = healthy(*arguments, **options)
        folder = shutil.copytree(made.folder, tmp_path / made.folder.name)
        return Checkpoint(folder, made.source, made.request, made.codes, made.facts)

    return copy
