"""The stored result of calibration: a folder with `codes.json` and a file for each layer.

A layer's file holds `FORMAT/LINEAR/FIELD` for each candidate, `source/TENSOR` for a folded weight
that a plan may leave unquantized, `changed/TENSOR` for the other tensors that folding changed, and
`cache/ATTENTION` for the key and value scales. A quantized output head has a file of its own.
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
FIELDS = [one.name for one in fields(QuantizedWeight) if one.name != "format"]


# How a format's inputs are rounded. An engine may not do it as the format says.
InputsOf = Callable[[Format], Quantizer | None]
own_inputs: InputsOf = attrgetter("inputs")


@dataclass(frozen=True)
class LayerCodes:
    """One layer under one plan."""

    weights: dict[str, QuantizedWeight]
    # Unquantized tensors that differ from the source's. Experts go by their per-expert names.
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    cache_scales: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    # With the last layer, if it is quantized.
    head: QuantizedWeight | None = None

    def overlay(
        self, rotation: int | None, device: torch.device, inputs_of: InputsOf = own_inputs
    ) -> Overlay:
        """Codes go to the device as they are, and are dequantized there, one matrix at a time."""
        makers = {f"{n}.weight": partial(dequantized, w, device) for n, w in self.weights.items()}
        inputs = {
            name: input_transform(inputs_of(w.format), w.input_scale, rotation)
            for name, w in self.weights.items()
        }
        head = None
        if self.head:
            rounding = input_transform(inputs_of(self.head.format), self.head.input_scale)
            head = Head(dequantized(self.head, device), rounding)
        return Overlay(merged(self.tensors, LazyTensors(makers)), inputs, self.cache_scales, head)


@dataclass(frozen=True)
class FittedLayer:
    """What a layer's file holds."""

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
    def __init__(
        self, folder: Path, plan: dict[str, str] | None = None, device: torch.device | str = "cpu"
    ) -> None:
        stored = json.loads((folder / DESCRIPTION).read_text())
        self.folder, self.device = folder, torch.device(device)
        self.spec = QuantSpec.from_json(stored["recipe"])
        self.plan: dict[str, str] = stored["plan"] if plan is None else plan
        self.layer_count: int = stored["layer_count"]

    def with_plan(self, plan: dict[str, str]) -> "Codes":
        """The same codes, with another choice among each linear's candidates."""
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

    def overlay(self, index: int, inputs_of: InputsOf = own_inputs, head: bool = True) -> Overlay:
        return self.layer(index, head).overlay(self.spec.rotate, self.device, inputs_of)

    def facts(self, index: int) -> dict[str, Any]:
        with safe_open(layer_file(self.folder, index), "pt") as file:
            return json.loads(file.metadata()["facts"])

    def save(self, folder: Path) -> None:
        # Here, so that the numerical core imports without the storage libraries.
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
    # Fused linears share their scalars, and safetensors won't store a tensor twice.
    apart = {key: one.cpu() if one.ndim else one.cpu().clone() for key, one in tensors.items()}
    save_whole(file, apart, layer.facts)


def write_head(folder: Path, head: QuantizedWeight) -> None:
    save_whole(folder / HEAD_FILE, {part: one.cpu() for part, one in _parts(head).items()}, {})


def _parts(weight: QuantizedWeight) -> dict[str, Tensor]:
    return {part: getattr(weight, part) for part in FIELDS if getattr(weight, part) is not None}


def save_whole(file: Path, tensors: dict[str, Tensor], facts: dict[str, Any]) -> None:
    """The file appears complete or not at all."""
    unfinished = file.with_suffix(".partial")
    dense = {key: tensor.contiguous() for key, tensor in tensors.items()}
    save_file(dense, unfinished, metadata={"facts": json.dumps(facts)})
    unfinished.replace(file)
