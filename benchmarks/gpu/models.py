"""Build one random decoder layer with the shapes of a well-known model."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quant_pipeline.calibration.codes import FittedLayer
from quant_pipeline.calibration.folding.tracing import Tracer
from quant_pipeline.calibration.job import Job
from quant_pipeline.calibration.one_layer import calibrate_layer
from quant_pipeline.calibration.passes.streams import Streams
from quant_pipeline.checkpoint.files import DTYPES, TensorInfo
from quant_pipeline.devices.copies import stack_on
from quant_pipeline.preflight.estimator.stand_ins import UnreadModel
from quant_pipeline.schema.spec import QuantSpec

FORMAT = "nvfp4"
# Weights are slices of a pool of random numbers. Its size is prime, so that no two rows are equal.
POOL = 16_777_259


def llama(hidden: int, inner: int, heads: int, shared: int, vocabulary: int) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "dtype": "bfloat16",
        "num_hidden_layers": 1,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": shared,
        "vocab_size": vocabulary,
    }


def with_experts(config: dict[str, Any], experts: int, chosen: int, head: int) -> dict[str, Any]:
    sizes = {"num_experts": experts, "num_experts_per_tok": chosen, "head_dim": head}
    inner = {"moe_intermediate_size": config["intermediate_size"]}
    return config | {"model_type": "qwen3_moe"} | sizes | inner


LARGE = {
    "Llama 8B": llama(4096, 14336, 32, 8, 128256),
    "Llama 70B": llama(8192, 28672, 64, 8, 128256),
    "Qwen3 235B": with_experts(llama(4096, 1536, 64, 4, 151936), 128, 8, 128),
}
SMALL = {
    "small dense": llama(128, 256, 4, 2, 512),
    "small experts": with_experts(llama(128, 64, 4, 2, 512), 4, 2, 32),
}


class RandomModel(UnreadModel):
    """A model with the same random weights on every device, held in host memory like a file."""

    def __init__(self, folder: Path, device: str) -> None:
        super().__init__(folder, device)
        generator = torch.Generator().manual_seed(0)
        pool = torch.randn(min(POOL, self.source_bytes + 1), generator=generator).bfloat16()
        self.stored = {info.file: _cut(pool, info, generator) for info in self.headers.values()}

    def _read(self, infos: list[TensorInfo]) -> Tensor:
        return stack_on([self.stored[info.file] for info in infos], self.device)


def _cut(pool: Tensor, info: TensorInfo, generator: torch.Generator) -> Tensor:
    count, start = math.prod(info.shape), int(torch.randint(len(pool), (), generator=generator))
    values = pool.expand(-(-(start + count) // len(pool)), -1).flatten()[start : start + count]
    values = values.view(info.shape).to(getattr(torch, DTYPES[info.dtype][1]))
    # Uneven norm gains give smoothing something to correct.
    return values.mul(0.5).exp() if values.ndim == 1 else values * info.shape[-1] ** -0.5


def write_config(config: dict[str, Any], folder: Path) -> Path:
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def spec_for(model: UnreadModel, method: str) -> QuantSpec:
    linears = model.inventory.linears.items()
    return QuantSpec(FORMAT, method, tuple(name for name, linear in linears if not linear.kept))


def random_tokens(model: UnreadModel, samples: int, length: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(model.inventory.head.rows, (samples, length), generator=generator)


class Calibration:
    """Sets up one layer's calibration. Tracing happens once per model, so `run` excludes it."""

    def __init__(self, model: RandomModel, method: str, tokens: Tensor) -> None:
        self.job = Job.for_spec(model, spec_for(model, method), Path())
        self.streams = Streams.start(self.job, tokens)
        with model.layer(0) as layer:
            self.wiring = Tracer(model).wiring(layer, self.streams.probe)

    def run(self) -> FittedLayer:
        with self.job.model.layer(0) as layer:
            return calibrate_layer(self.job, layer, self.wiring, self.streams)
