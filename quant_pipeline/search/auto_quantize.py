"""Sensitivity scores from ModelOpt's `auto_quantize`, which loads the whole model and uses RTN."""

import io
import math
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.quantization.nn.modules.tensor_quantizer import register_quant_backend
from torch import Tensor

from quant_pipeline.devices.determinism import deterministic
from quant_pipeline.devices.memory import device_memory
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import FORMATS, SOURCE, Format, with_group
from quant_pipeline.formats.rounding import fake_quantize, reach
from quant_pipeline.models.inventory import Inventory, Linear
from quant_pipeline.models.source import load_whole
from quant_pipeline.runtime.arithmetic import is_emulated
from quant_pipeline.runtime.memory import has_room
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.schema.spec import QuantSpec
from quant_pipeline.search.fisher import Sensitivity

BACKEND = "quant_pipeline"


def load_whole_model(streamed: StreamedModel) -> Any:
    """Load the model, including its output head, as the class that it was saved from."""
    dtype, size = streamed.inventory.dtype, streamed.source_bytes
    # The backward pass can't be intercepted, and in an emulated dtype it would take hours.
    if is_emulated(torch.empty(0, dtype=dtype, device=streamed.device)):
        size, dtype = size * 4 // dtype.itemsize, torch.float32
    if not has_room(size, streamed.device) and 2 * size > device_memory(str(streamed.device)).free:
        raise Refusal(
            f"auto_quantize needs the whole model, {size / 1e9:.1f} GB, and as much again free "
            f"on {streamed.device}.",
            "Use --scorer streamed, which loads one layer at a time.",
        )
    model = load_whole(streamed.folder, dtype=dtype, experts_implementation="eager")
    return model.to(streamed.device)


def auto_quantize_sensitivity(
    model: Any, inventory: Inventory, spec: QuantSpec, tokens: Tensor
) -> Sensitivity:
    # ModelOpt computes the loss only after calibrating every format, so check the loss first.
    with torch.no_grad():
        loss = getattr(_forward(model, tokens[:1]), "loss", None)
    if loss is None or not math.isfinite(loss):
        return Sensitivity(None if loss is None else loss.item(), {})

    state = run_auto_quantize(model, inventory, spec, tokens, effective_bits=16)
    members = linears_by_module(inventory, spec)
    damage: dict[str, dict[str, float]] = defaultdict(dict)
    for group in state["candidate_stats"].values():
        linears = [linear for module in group["module_names"] for linear in members.get(module, [])]
        for choice, score in zip(group["formats"], group["raw_scores"], strict=True):
            damage[format_of(choice)] |= {linear.name: score / len(linears) for linear in linears}
    return Sensitivity(loss.item(), damage)


def run_auto_quantize(
    model: Any, inventory: Inventory, spec: QuantSpec, tokens: Tensor, effective_bits: float
) -> dict[str, Any]:
    """Insert quantizers, calibrate their ranges, score and solve. `model` is changed in place."""
    searched = linears_by_module(inventory, spec)
    formats = [name for name in (spec.format, spec.wider) if name and name != SOURCE]
    with _quietly(), torch.enable_grad(), deterministic(model.device):
        _, state = mtq.auto_quantize(
            model,
            constraints={"effective_bits": effective_bits},
            quantization_formats=[(_config(spec.scheme(name)), name) for name in formats],
            data_loader=tokens.split(1),
            forward_step=_forward,
            loss_func=lambda output, _: output.loss,
            disabled_layers=[name for name, _ in model.named_modules() if name not in searched],
            num_calib_steps=len(tokens),
            num_score_steps=len(tokens),
        )
    return state


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence ModelOpt's verbose output, except for progress bars on a terminal."""
    bars = sys.stderr if sys.stderr.isatty() else io.StringIO()
    with warnings.catch_warnings(), redirect_stdout(io.StringIO()), redirect_stderr(bars):
        warnings.filterwarnings("ignore", "AutoQuantize: Huggingface model detected")
        warnings.simplefilter("ignore", FutureWarning)
        yield


def linears_by_module(inventory: Inventory, spec: QuantSpec) -> dict[str, list[Linear]]:
    """Group the searched linear layers by ModelOpt module. A layer's experts are one module."""
    members = defaultdict(list)
    for linear in map(inventory.linears.__getitem__, spec.searched):
        module = linear.module if linear.expert is None else linear.module.rsplit(".", 2)[0]
        members[module].append(linear)
    return dict(members)


def format_of(choice: Any) -> str:
    return SOURCE if choice.is_no_quant else str(choice).partition("(")[0]


def _forward(model: Any, ids: Tensor) -> Any:
    ids = ids.to(model.device)
    return model(input_ids=ids, labels=ids, use_cache=False)


def _config(format: Format) -> dict[str, Any]:
    """Build a config in which ModelOpt tracks each tensor's range and our backend quantizes."""
    sides = {"*weight_quantizer*": "weights"} | (
        {"*input_quantizer": "inputs"} if format.inputs else {}
    )
    entries = [
        {
            "quantizer_name": pattern,
            "cfg": {
                "num_bits": getattr(format, side).element.bits,
                "axis": None,
                "backend": BACKEND,
                "backend_extra_args": {
                    "format": format.name,
                    "group": format.weights.block[1],
                    "side": side,
                },
            },
        }
        for pattern, side in sides.items()
    ]
    return {
        "quant_cfg": [{"quantizer_name": "*", "enable": False}, *entries],
        "algorithm": "max",
        "effective_bits": format.weights.bits,
    }


def _fake_quantize(x: Tensor, quantizer: Any) -> Tensor:
    """Fake-quantize with RTN in plain torch, because ModelOpt's NVFP4 and MX kernels need CUDA."""
    arguments = quantizer.backend_extra_args
    our_quantizer = getattr(
        with_group(FORMATS[arguments["format"]], arguments["group"]), arguments["side"]
    )
    values, scale = x.detach().float(), None
    if our_quantizer.global_scale:
        # An expert that calibration never reached has no range yet.
        amax = values.abs().amax() if quantizer.amax is None else quantizer.amax.float()
        # This is ModelOpt's global scale, which is not rounded to a power of two.
        scale = amax.clamp(min=1e-20) / reach(our_quantizer)
    quantized = fake_quantize(values, our_quantizer, scale).to(x.dtype)
    return quantized + (x - x.detach()) if x.requires_grad else quantized


register_quant_backend(BACKEND, _fake_quantize)
