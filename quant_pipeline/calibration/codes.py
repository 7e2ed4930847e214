"""Read and write the result of calibration: a folder with `codes.json` and a file for each layer.

A layer's file holds `FORMAT/LINEAR/FIELD` for each candidate format, `source/TENSOR` for a folded
weight that a plan may leave unquantized, `changed/TENSOR` for the other tensors that folding
changed, `fold/PRODUCER` for the scales that it used, and `cache/ATTENTION` for the KV cache scales.
A quantized output head has its own file, and so have the baselines' results on the held-out data.
A quantized MTP layer is stored as one more layer.

Format 2 packs the codes and block scales, as `formats/packing.py` describes. Each tensor's dtype
says whether it is packed, so a calibration that was begun in format 1 is finished in format 2.
"""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from quant_pipeline.calibration.folding.folds import Fold, Link
from quant_pipeline.calibration.stacks import stacked
from quant_pipeline.checkpoint.files import read_ahead, read_header, read_tensor
from quant_pipeline.checkpoint.writing import write_tensors
from quant_pipeline.devices.copies import to_device
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import SOURCE, Format
from quant_pipeline.formats.rounding import input_transform
from quant_pipeline.formats.scheme import Quantizer
from quant_pipeline.formats.weights import QuantizedWeight
from quant_pipeline.fs.background import Background
from quant_pipeline.runtime.layer import Head, Overlay
from quant_pipeline.runtime.lazy import LazyTensors, Stackable, merged
from quant_pipeline.runtime.ranks import ranks
from quant_pipeline.schema.spec import QuantSpec

FORMAT_VERSION = 2
DESCRIPTION, HEAD_FILE, BASELINES_FILE = "codes.json", "head.safetensors", "baselines.safetensors"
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

        Codes are copied to the device and dequantized there on demand, experts' in stacks.
        """
        make = partial(dequantized, device=device), _stack_maker(device)
        makers = {
            f"{name}.weight": Stackable(*make, weight, (weight.format.name, weight.shape))
            for name, weight in self.weights.items()
        }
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
    # They are applied already, and are kept only to convert adapters.
    folds: list[Fold] = field(default_factory=list)


# Stores a fitted layer, given its index.
Keep = Callable[[int, FittedLayer], None]


def dequantized(weight: QuantizedWeight, device: torch.device) -> Tensor:
    return weight.moved(partial(to_device, device=device)).dequantize()


@cache
def _stack_maker(device: torch.device) -> Callable[[list[QuantizedWeight]], Tensor]:
    """Return one function for each device, so that several overlays can share a stack."""
    return lambda weights: stacked(weights, device).dequantize()


class Codes:
    """Reads a calibration folder. The plan selects one candidate format for each linear layer."""

    def __init__(
        self, folder: Path, plan: dict[str, str] | None = None, device: torch.device | str = "cpu"
    ) -> None:
        stored = json.loads((folder / DESCRIPTION).read_text())
        if stored["format_version"] > FORMAT_VERSION:
            cause = f"{folder} was written by a newer quant-pipeline."
            raise Refusal(cause, "Upgrade, or choose another --store.")
        self.folder, self.device = folder, torch.device(device)
        self.spec = QuantSpec.from_json(stored["recipe"])
        self.plan: dict[str, str] = stored["plan"] if plan is None else plan
        self.layer_count: int = stored["layer_count"]
        self._is_stored_plan = self.plan == stored["plan"]
        self._reader, self._last_read = Background(), -1

    def with_plan(self, plan: dict[str, str]) -> "Codes":
        """Return a view of the same folder under a different plan."""
        return Codes(self.folder, plan, self.device)

    def layer(self, index: int, head: bool = True) -> LayerCodes:
        """Map a layer's planned codes into memory, and start to read the next layer ahead.

        Only the pages that are used are read, so a rank never touches the other ranks' experts.
        """
        stored = self._read(index, self._is_planned)
        # Gradients are computed from the last layer to the first.
        following = index - 1 if index == self._last_read - 1 else index + 1
        if index != self._last_read and 0 <= following < self.layer_count and ranks().is_first:
            self._reader.submit(partial(self._read_ahead, following))
        self._last_read = index
        weights = dict(sorted(pair for weights in stored.candidates for pair in weights.items()))
        quantized_head = self.head() if head and index == self.layer_count - 1 else None
        tensors = stored.changed | stored.unquantized
        return LayerCodes(weights, tensors, stored.cache_scales, quantized_head)

    def fitted(self, index: int) -> FittedLayer:
        """Read a layer's tensors for every candidate, whatever the plan."""
        return self._read(index, lambda key: not key.startswith("fold/"))

    def cache_scales(self, index: int) -> dict[str, tuple[Tensor, Tensor]]:
        return self._read(index, lambda key: key.startswith("cache/")).cache_scales

    def folds(self, index: int) -> list[Fold]:
        with safe_open(layer_file(self.folder, index), "pt") as file:
            links = (Link(**link) for link in json.loads(file.metadata().get("links", "[]")))
            return [Fold(link, file.get_tensor(f"fold/{link.producer}")) for link in links]

    def baselines(self) -> dict[str, Tensor]:
        """Return the baselines' results on the held-out data, if this plan's were stored."""
        stored = read_header(self.folder / BASELINES_FILE) if self._has_baselines else {}
        return {name: read_tensor(info) for name, info in stored.items()}

    @property
    def _has_baselines(self) -> bool:
        return self._is_stored_plan and (self.folder / BASELINES_FILE).exists()

    def _is_planned(self, key: str) -> bool:
        kind, name, *_ = key.split("/")
        return kind in ("cache", "changed", self.plan.get(name.removesuffix(".weight")))

    def _read_ahead(self, index: int) -> None:
        # If the layer is ever needed, reading it reports the error.
        with suppress(Refusal, OSError):
            header = read_header(layer_file(self.folder, index))
            read_ahead(header[key] for key in header if self._is_planned(key))

    def _read(self, index: int, is_wanted: Callable[[str], bool]) -> FittedLayer:
        with safe_open(layer_file(self.folder, index), "pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.offset_keys() if is_wanted(key)}
        layer = FittedLayer([], {}, {}, {}, {})
        parts: dict[str, dict[str, dict[str, Tensor]]] = {}
        for key, tensor in tensors.items():
            kind, name, *part = key.split("/")
            # A scalar that is kept would otherwise keep the whole file mapped.
            tensor = tensor if tensor.ndim else tensor.clone()
            if kind == "cache":
                layer.cache_scales[name] = (tensor[0].clone(), tensor[1].clone())
            elif kind in ("changed", SOURCE):
                (layer.unquantized if kind == SOURCE else layer.changed)[name] = tensor
            else:
                parts.setdefault(kind, {}).setdefault(name, {})[part[0]] = tensor
        for format, linears in parts.items():
            layer.candidates.append({n: self._weight(format, linears[n]) for n in linears})
        return layer

    def head(self) -> QuantizedWeight | None:
        if self.spec.head is None:
            return None
        stored = read_header(self.folder / HEAD_FILE)
        found = {part: read_tensor(info) for part, info in stored.items()}
        return self._weight(self.spec.head, found)

    def mtp(self) -> dict[str, QuantizedWeight]:
        """Return the codes of the MTP layer's quantized linear layers, by checkpoint name."""
        candidates = self.fitted(self.layer_count).candidates if self.spec.mtp else []
        return dict(sorted(pair for weights in candidates for pair in weights.items()))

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
        for index in range(self.layer_count + bool(self.spec.mtp)):
            link_with_digest(layer_file(self.folder, index), layer_file(folder, index))
        if self.spec.head:
            link_with_digest(self.folder / HEAD_FILE, folder / HEAD_FILE)
        if self._has_baselines:
            link_with_digest(self.folder / BASELINES_FILE, folder / BASELINES_FILE)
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
    """Write a layer whose tensors are all in host memory."""
    tensors = {
        f"{weight.format.name}/{name}/{part}": tensor
        for weights in layer.candidates
        for name, weight in weights.items()
        for part, tensor in _parts(weight).items()
    }
    tensors |= {f"{SOURCE}/{name}": tensor for name, tensor in layer.unquantized.items()}
    tensors |= {f"changed/{name}": tensor for name, tensor in layer.changed.items()}
    tensors |= {f"cache/{name}": torch.stack(pair) for name, pair in layer.cache_scales.items()}
    tensors |= {f"fold/{fold.link.producer}": fold.scale for fold in layer.folds}
    links = {"links": json.dumps([asdict(x.link) for x in layer.folds])} if layer.folds else {}
    write_tensors(file, tensors, {"facts": json.dumps(layer.facts), **links})


def write_head(folder: Path, head: QuantizedWeight) -> None:
    write_tensors(folder / HEAD_FILE, _parts(head), {})


def _parts(weight: QuantizedWeight) -> dict[str, Tensor]:
    packed = weight.packed()
    parts = {part: getattr(packed, part) for part in FIELDS}
    return {part: tensor for part, tensor in parts.items() if tensor is not None}
