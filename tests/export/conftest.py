from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from quant_pipeline.calibration.calibrate import calibrate
from quant_pipeline.calibration.codes import Codes
from quant_pipeline.engines.engine import parse_engine
from quant_pipeline.export.checkpoint import write_checkpoint
from quant_pipeline.planning.feasibility import make_spec
from quant_pipeline.runtime.arithmetic import NativeArithmetic
from quant_pipeline.runtime.driver import run_model
from quant_pipeline.runtime.evaluation import compare
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.schema.request import Request
from tests.tiny_models import build_tiny_model

TOKENS = torch.randint(320, (6, 48), generator=torch.Generator().manual_seed(0))


@dataclass
class Calibrated:
    request: Request
    source: Path
    codes: Codes

    def write(self, engine="transformers", name=None):
        layout = "modelopt" if engine.startswith("trtllm") else "compressed-tensors"
        folder = self.source.parent / (name or engine)
        write_checkpoint(self.source, self.codes, layout, [parse_engine(engine)], folder)
        return folder

    def tensors(self, engine="transformers"):
        return load_file(self.write(engine) / "model.safetensors")

    def load(self):
        """As a user would, with no options. Nothing may be missing or left over."""
        model, report = AutoModelForCausalLM.from_pretrained(self.write(), output_loading_info=True)
        assert not report["missing_keys"] and not report["mismatched_keys"]
        assert not [name for name in report["unexpected_keys"] if ".experts." not in name]
        return model

    @torch.no_grad()
    def kl(self, model, planned=True):
        """From the calibrated model, or else from the original, to a loaded one."""
        streamed = StreamedModel(self.source, "cpu")
        states = run_model(streamed, TOKENS[4:], self.codes.overlay if planned else None)
        # Where the CPU emulates bfloat16, its kernels differ from ours in the last bit, which
        # rounded activations would blow up.
        with NativeArithmetic():
            got = model(TOKENS[4:]).logits.float().log_softmax(-1)
        return compare(streamed.log_probabilities(states), got, TOKENS[4:]).kl


@pytest.fixture
def calibrated(tmp_path):
    def make(architecture, format, *, widen=None, model=None, folder="", **options):
        """`widen` is a part of the names of the linears that get the wider candidate."""
        root = tmp_path / folder
        source = build_tiny_model(architecture, root / "source", **model or {})
        options = {"method": "rtn", "engine": ["vllm"], "max_kl": 1 if widen else None} | options
        request = Request(model="tiny", revision="0", format=format, **options)
        spec = make_spec(request, source)
        assert calibrate(source, TOKENS[:4], spec, root / "codes", "cpu").passed
        codes = Codes(root / "codes")
        if widen:
            plan = {name: spec.wider if widen in name else format for name in spec.linears}
            codes.with_plan(plan).save(root / "mixed")
            codes = Codes(root / "mixed")
        return Calibrated(request, source, codes)

    return make
