"""Run one seeded case: damage a healthy checkpoint, measure the harm, and run `check` on it."""

import math
import shutil
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from benchmarks.damage.kinds import KINDS
from quant_pipeline.calibration.calibrate import calibrate
from quant_pipeline.calibration.codes import Codes
from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.engines.engine import parse_engine
from quant_pipeline.engines.serving import anywhere, layout_for
from quant_pipeline.errors import Refusal
from quant_pipeline.export.checkpoint import write_checkpoint
from quant_pipeline.formats import ALL
from quant_pipeline.inspector.checkpoint import check_checkpoint, status
from quant_pipeline.inspector.files.all_rules import is_decodable
from quant_pipeline.inspector.numbers.simulation import as_unquantized, layer_overlay, read_layer
from quant_pipeline.inspector.stored import StoredCheckpoint
from quant_pipeline.planning.feasibility import make_spec
from quant_pipeline.runtime.driver import run_model
from quant_pipeline.runtime.evaluation import compare
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.schema.request import Request
from tests.tiny_models import build_tiny_model

_TOKENS = torch.randint(3, 320, (16, 64), generator=torch.Generator().manual_seed(1))
CALIBRATION, HELD_OUT = _TOKENS.split([10, 6])
# Damage is harmful if it raises KL by half or more.
HARMFUL = 1.5


@dataclass(frozen=True)
class Export:
    model: str
    format: str
    method: str
    # vLLM reads compressed-tensors' layout, and TensorRT-LLM ModelOpt's.
    engine: str


EXPORTS = [
    Export(*combination)
    for combination in product(
        ("llama", "qwen3_moe"), ALL, ("rtn", "gptq", "best"), ("vllm", "trtllm")
    )
    # TensorRT-LLM has no kernel for int4 experts, so that export is never written.
    if (combination[0], combination[1], combination[3]) != ("qwen3_moe", "int4_awq", "trtllm")
]


@dataclass(frozen=True)
class Case:
    seed: int
    export: Export
    kind: str
    damage: str
    # KL as a multiple of the healthy checkpoint's. It is infinite if the files can't be run.
    harm: float
    # `check`'s status, or "refused".
    status: str

    @property
    def is_harmful(self) -> bool:
        return self.harm >= HARMFUL

    @property
    def is_reported(self) -> bool:
        return self.status in ("failed", "refused")


class Checkpoints:
    """Builds each source and each healthy export once, in `folder`."""

    def __init__(self, folder: Path, exports: list[Export]) -> None:
        self.folder, self.exports = folder, exports
        self._expected: dict[str, list[Tensor]] = {}
        self._healthy_kl: dict[Export, float] = {}

    def case(self, seed: int) -> Case:
        random = Random(seed)
        export, kind = random.choice(self.exports), random.choice(list(KINDS))
        if export not in self._healthy_kl:
            self._healthy_kl[export] = self.kl(export, self.healthy(export))
        with TemporaryDirectory() as scratch:
            folder = Path(scratch, "damaged")
            shutil.copytree(self.healthy(export), folder, copy_function=shutil.copyfile)
            damage = KINDS[kind](folder, random)
            try:
                harm = self.kl(export, folder) / self._healthy_kl[export]
            except Exception:  # A loader can raise anything.
                harm = math.inf
            return Case(seed, export, kind, damage, harm, self.status(export, folder))

    def status(self, export: Export, folder: Path) -> str:
        try:
            return status(check_checkpoint(str(folder), source=str(self.source(export)), deep=True))
        except Refusal:
            return "refused"

    @torch.no_grad()
    def kl(self, export: Export, folder: Path) -> float:
        """Return the KL from the source to the files, with activations quantized as declared."""
        if export.model not in self._expected:
            source = StreamedModel(self.source(export), "cpu")
            self._expected[export.model] = [*source.log_probabilities(run_model(source, HELD_OUT))]
        stored = StoredCheckpoint(folder)
        if not is_decodable(stored):
            return math.inf
        model = StreamedModel(folder, "cpu", as_unquantized(stored))
        states = run_model(
            model, HELD_OUT, lambda i: layer_overlay(stored, i, read_layer(stored, i, "cpu"))
        )
        kl = compare(self._expected[export.model], model.log_probabilities(states), HELD_OUT).kl
        return math.inf if math.isnan(kl) else kl

    def source(self, export: Export) -> Path:
        folder = self.folder / export.model
        return folder if folder.exists() else build_tiny_model(export.model, folder)

    def healthy(self, export: Export) -> Path:
        folder = self.folder / "-".join(vars(export).values())
        if not folder.exists():
            source, engine = self.source(export), export.engine
            options = {"format": export.format, "method": export.method, "engine": [engine]}
            config = read_config(source)
            spec = make_spec(Request(model="tiny", revision="0", **options), source)
            layout = layout_for(engine, anywhere([export.format], config), config)
            with TemporaryDirectory() as codes:
                assert calibrate(source, CALIBRATION, spec, Path(codes), "cpu").passed
                write_checkpoint(source, Codes(Path(codes)), layout, [parse_engine(engine)], folder)
        return folder
