"""Read and write the result of calibration: a folder with `codes.json` and a file for each layer.

A layer's file holds `FORMAT/LINEAR/FIELD` for each candidate format, `source/TENSOR` for a folded
weight that a plan may leave unquantized, `changed/TENSOR` for the other tensors that folding
changed, and `cache/ATTENTION` for the KV cache scales. A quantized output head has its own file.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from quant_pipeline.checkpoint.files import read_header, read_tensor
from quant_pipeline.devices.copies import to_device
from quant_pipeline.formats import SOURCE, Format
from quant_pipeline.formats.rounding import input_transform
from quant_pipeline.formats.scheme import Quantizer
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.runtime.layer import Head, Overlay
from quant_pipeline.runtime.lazy import LazyTensors, merged
from quant_pipeline.schema.spec import QuantSpec

FORMAT_VERSION = 1
DESCRIPTION, HEAD_FILE = "codes.json", "head.safetensors"
FIELDS = [attribute.name for attribute in fields(QuantizedWeight) if attribute.name != "format"]


# Returns the activation quantizer to simulate for a format. An engine's may differ from the
# format's.
InputsOf = Callable[[Format], Quantizer | None]
format_inputs: InputsOf = attrgetter("inputs")


@dataclass(frozen=True)
class LayerCodes:
    """The codes and changed tensors of one decoder layer under one plan."""

    weights: dict[str, QuantizedWeight]
    # Unquantized tensors that differ from the source's. Experts use their per-expert names.
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    cache_scales: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    # The quantized output head, if any. Only the last layer carries it.
    head: QuantizedWeight | None = None

    def overlay(
        self, rotation: int | None, device: torch.device, inputs_of: InputsOf = format_inputs
    ) -> Overlay:
        """Return an overlay that makes a layer simulate these codes.

        Codes are copied to the device and dequantized there on demand, one matrix at a time.
        """
        makers = {f"{n}.weight": partial(dequantized, w, device) for n, w in self.weights.items()}
        inputs = {
            name: input_transform(inputs_of(w.format), w.input_scale, rotation)
            for name, w in self.weights.items()
        }
        head = None
        if self.head:
            quantize_inputs = input_transform(inputs_of(self.head.format), self.head.input_scale)
            head = Head(dequantized(self.head, device), quantize_inputs)
        return Overlay(merged(self.tensors, LazyTensors(makers)), inputs, self.cache_scales, head)


@dataclass(frozen=True)
class FittedLayer:
    """The result of calibrating one decoder layer, as stored in its file."""

    candidates: list[dict[str, QuantizedWeight]]
    # Folded weights that a plan may leave unquantized, and the other tensors that folding changed.
    unquantized: dict[str, Tensor]
    changed: dict[str, Tensor]
    cache_scales: dict[str, tuple[Tensor, Tensor]]
    facts: dict[str, Any]


def on_device(weight: QuantizedWeight, device: torch.device) -> QuantizedWeight:
    return weight.moved(partial(to_device, device=device))


def dequantized(weight: QuantizedWeight, device: torch.device) -> Tensor:
    return on_device(weight, device).dequantize()


class Codes:
    """Reads a calibration folder. The plan selects one candidate format for each linear layer."""

    def __init__(
        self, folder: Path, plan: dict[str, str] | None = None, device: torch.device | str = "cpu"
    ) -> None:
        stored = json.loads((folder / DESCRIPTION).read_text())
        self.folder, self.device = folder, torch.device(device)
        self.spec = QuantSpec.from_json(stored["recipe"])
        self.plan: dict[str, str] = stored["plan"] if plan is None else plan
        self.layer_count: int = stored["layer_count"]

    def with_plan(self, plan: dict[str, str]) -> "Codes":
        """Return a view of the same folder under a different plan."""
        return Codes(self.folder, plan, self.device)

    def layer(self, index: int, head: bool = True) -> LayerCodes:
        tensors: dict[str, Tensor] = {}
        layer = LayerCodes({}, tensors)
        parts: dict[str, dict[str, Tensor]] = {}
        for key, info in read_header(layer_file(self.folder, index)).items():
            kind, name, *part = key.split("/")
            if kind == "cache":
                keys, values = read_tensor(info)
                layer.cache_scales[name] = (keys.clone(), values.clone())
            elif kind == "changed" or kind == SOURCE == self.plan[name.removesuffix(".weight")]:
                tensors[name] = read_tensor(info)
            elif kind == self.plan.get(name):
                parts.setdefault(name, {})[part[0]] = read_tensor(info)
        for name, found in sorted(parts.items()):
            layer.weights[name] = self._weight(self.plan[name], found)
        return replace(layer, head=self.head()) if head and index == self.layer_count - 1 else layer

    def head(self) -> QuantizedWeight | None:
        if self.spec.head is None:
            return None
        stored = read_header(self.folder / HEAD_FILE)
        found = {part: read_tensor(info) for part, info in stored.items()}
        return self._weight(self.spec.head, found)

    def _weight(self, format: str, parts: dict[str, Tensor]) -> QuantizedWeight:
        return QuantizedWeight(self.spec.scheme(format), **dict.fromkeys(FIELDS) | parts)  # type: ignore[arg-type]

    def overlay(
        self, index: int, inputs_of: InputsOf = format_inputs, head: bool = True
    ) -> Overlay:
        return self.layer(index, head).overlay(self.spec.rotate, self.device, inputs_of)

    def facts(self, index: int) -> dict[str, Any]:
        with safe_open(layer_file(self.folder, index), "pt") as file:
            return json.loads(file.metadata()["facts"])

    def save(self, folder: Path) -> None:
        # Imported here so that the numerical core can be imported without the storage libraries.
        from quant_pipeline.fs.digests import link_with_digest

        folder.mkdir(parents=True, exist_ok=True)
        for index in range(self.layer_count):
            link_with_digest(layer_file(self.folder, index), layer_file(folder, index))
        if self.spec.head:
            link_with_digest(self.folder / HEAD_FILE, folder / HEAD_FILE)
        write_description(folder, self.spec, self.plan, self.layer_count)


def layer_file(folder: Path, index: int) -> Path:
    return folder / f"layer-{index:05}.safetensors"


def write_description(folder: Path, spec: QuantSpec, plan: dict[str, str], layers: int) -> None:
    description = {
        "format_version": FORMAT_VERSION,
        "recipe": spec.as_json(),
        "plan": plan,
        "layer_count": layers,
    }
    (folder / DESCRIPTION).write_text(json.dumps(description, indent=1))


def write_layer(file: Path, layer: FittedLayer) -> None:
    tensors = {
        f"{weight.format.name}/{name}/{part}": tensor
        for weights in layer.candidates
        for name, weight in weights.items()
        for part, tensor in _parts(weight).items()
    }
    tensors |= {f"{SOURCE}/{name}": tensor for name, tensor in layer.unquantized.items()}
    tensors |= {f"changed/{name}": tensor for name, tensor in layer.changed.items()}
    tensors |= {f"cache/{name}": torch.stack(pair) for name, pair in layer.cache_scales.items()}
    # Fused linear layers share their scalar scales, and safetensors refuses shared memory.
    unshared = {key: t.cpu() if t.ndim else t.cpu().clone() for key, t in tensors.items()}
    _save_atomically(file, unshared, layer.facts)


def write_head(folder: Path, head: QuantizedWeight) -> None:
    tensors = {part: tensor.cpu() for part, tensor in _parts(head).items()}
    _save_atomically(folder / HEAD_FILE, tensors, {})


def _parts(weight: QuantizedWeight) -> dict[str, Tensor]:
    return {part: getattr(weight, part) for part in FIELDS if getattr(weight, part) is not None}


def _save_atomically(file: Path, tensors: dict[str, Tensor], facts: dict[str, Any]) -> None:
    unfinished = file.with_suffix(".partial")
    dense = {key: tensor.contiguous() for key, tensor in tensors.items()}
    save_file(dense, unfinished, metadata={"facts": json.dumps(facts)})
    unfinished.replace(file)
