import functools
import itertools
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch

from quant_pipeline.calibration.calibrate import calibrate
from quant_pipeline.calibration.codes import Codes
from quant_pipeline.data.dataset import save_tokens
from quant_pipeline.formats import FORMATS
from quant_pipeline.formats.folding import settled_fold
from quant_pipeline.models.inventory import take_inventory
from quant_pipeline.planning.feasibility import make_spec
from quant_pipeline.schema.request import Request
from quant_pipeline.schema.spec import QuantSpec
from quant_pipeline.search.scores import score
from quant_pipeline.search.search import search
from tests.tiny_models import build_tiny_model

_folders = itertools.count()


@dataclass
class Case:
    """A tiny model, calibrated with both candidates."""

    root: Path
    spec: QuantSpec
    tokens: dict

    def __post_init__(self):
        self.source, self.dataset, self.codes = (self.root / n for n in ("model", "data", "codes"))

    def request(self, **options):
        return Request(model="tiny", revision="0", format=self.spec.format, **options)

    def under(self, format, **options):
        """The same model and text, with the recipe that these options get under a budget."""
        root = self.root / f"recipe-{next(_folders)}"
        root.mkdir()
        for shared in (self.source, self.dataset):
            (root / shared.name).symlink_to(shared)
        request = self.request(method="rtn", max_kl=1, **options).model_copy(
            update={"format": format}
        )
        spec = make_spec(request, self.source)
        calibrate(self.source, self.tokens["calibration"], spec, root / "codes", "cpu")
        return Case(root, spec, self.tokens)

    def score(self, scorer="streamed"):
        out = self.root / scorer
        if not out.exists():
            score(self.request(scorer=scorer), self.source, self.dataset, self.codes, out, "cpu")
        return out

    def search(self, scorer="streamed", **budget):
        out = self.root / f"search-{next(_folders)}"
        request, scores = self.request(scorer=scorer, **budget), budget and self.score(scorer)
        outcome = search(request, self.source, self.dataset, self.codes, scores or None, out, "cpu")
        return outcome, Codes(out)


@pytest.fixture(scope="session")
def case(tmp_path_factory):
    @functools.cache
    def build(architecture="llama", format="nvfp4", method="gptq", rotate=None, kv_cache=False):
        root = tmp_path_factory.mktemp(architecture)
        source = build_tiny_model(architecture, root / "model")
        linears = [one.name for one in take_inventory(source).linears.values() if not one.kept]
        spec = QuantSpec(
            format, method, tuple(linears), FORMATS[format].wider, 64, rotate, kv_cache
        )
        spec = replace(spec, fold=settled_fold(None, format))
        ids = torch.randint(256, (24, 64), generator=torch.Generator().manual_seed(0))
        tokens = dict(zip(("calibration", "search", "held_out"), ids.split(8), strict=True))
        save_tokens(root / "data", tokens)
        calibrate(source, tokens["calibration"], spec, root / "codes", "cpu")
        return Case(root, spec, tokens)

    return build
