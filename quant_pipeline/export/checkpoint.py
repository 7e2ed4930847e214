"""Export a checkpoint: the source's files, with the tensors that calibration changed replaced.

No model is loaded and saved again, so tensor names, unused weights and small files are kept.
"""

import importlib
import shutil
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from quant_pipeline.calibration.codes import Codes, LayerCodes, on_device
from quant_pipeline.checkpoint.config import is_tied
from quant_pipeline.checkpoint.encoded import plain_headers, without_quantization
from quant_pipeline.checkpoint.files import TensorInfo, read_config, read_headers
from quant_pipeline.checkpoint.tied_head import own_head
from quant_pipeline.checkpoint.weight_files import WEIGHTS_KEY
from quant_pipeline.devices.copies import to_host
from quant_pipeline.engines.contract import COMPRESSED_TENSORS, MODELOPT
from quant_pipeline.engines.engine import Engine, parse_engine
from quant_pipeline.engines.serving import required_placeholders
from quant_pipeline.export.checks import check_export
from quant_pipeline.export.contents import Contents
from quant_pipeline.export.shards import ShardWriter
from quant_pipeline.export.small_files import (
    copy_small_files,
    remove_local_paths,
    untied,
    with_dtype,
    write_json,
)
from quant_pipeline.models.decoding import read_plain
from quant_pipeline.models.inventory import Inventory, take_inventory
from quant_pipeline.models.parameter_views import EXPERT_PARTS
from quant_pipeline.models.skeleton import model_class
from quant_pipeline.planning.bits import modelopt_extra_bits, plan_bits
from quant_pipeline.process.progress import track
from quant_pipeline.schema.facts import ExportFacts
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.schema.request import Request

# A layout's module is imported only when an engine needs it. Each defines `default_dtype`,
# `write_config`, `linear_tensors` and `cache_tensors`. The last two return tensors whose names are
# relative to their module.
LAYOUTS = {
    COMPRESSED_TENSORS: "quant_pipeline.export.compressed",
    MODELOPT: "quant_pipeline.export.modelopt",
}


def export(
    request: Request, source: Path, codes: Path, layouts: dict[str, str], out: Path, device: str
) -> Outcome:
    """Write `out/LAYOUT` for each engine's layout, and check the files."""
    fitted, readers = Codes(codes, device=device), defaultdict(list)
    for engine, layout in layouts.items():
        readers[out / layout].append(parse_engine(engine))
    for folder, engines in readers.items():
        write_checkpoint(source, fitted, folder.name, engines, folder)
    inventory = take_inventory(source)
    extra = modelopt_extra_bits(inventory, fitted.plan) if MODELOPT in layouts.values() else 0
    facts: ExportFacts = {
        "bits": plan_bits(inventory, fitted.spec, fitted.plan) + extra,
        "bytes": max(map(_weight_bytes, readers)),
        "source_bytes": _weight_bytes(source),
        "layouts": layouts,
    }
    return Outcome(facts, check_export(request, source, fitted, readers, device))


def write_checkpoint(
    source: Path, codes: Codes, layout_name: str, engines: list[Engine], folder: Path
) -> None:
    layout = importlib.import_module(LAYOUTS[layout_name])
    config, remaining = without_quantization(read_config(source)), plain_headers(source)
    config.pop(WEIGHTS_KEY, None)  # The export uses the standard file names.
    formats = codes.spec.schemes(codes.plan)
    matrices = [
        name.removesuffix(".weight")
        for name, info in sorted(remaining.items())
        if name.endswith(".weight") and len(info.shape) == 2
    ]
    inventory = take_inventory(source)
    # A server looks up stacked experts in the ignore list under the name of expert 0.
    matrices += [
        f"{parent}.0.{part}"
        for name in inventory.unloaded
        for parent, _, leaf in [name.rpartition(".")]
        if parent.endswith(".experts") and len(remaining[name].shape) == 3
        for part in EXPERT_PARTS.get(leaf, (leaf,))
    ]
    contents = Contents(config, inventory, codes.spec, formats, matrices, engines, layout_name)
    placeholders = [name for engine in engines for name in required_placeholders(engine, config)]

    # Remove any shards that an interrupted export left behind.
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    shards = ShardWriter(folder)
    for index in track(range(codes.layer_count), f"Writing {layout_name}"):
        layer = codes.layer(index)
        changed = _as_in_source(layer.tensors, contents.inventory, remaining)
        shards.add(
            changed | _quantized_tensors(layout, contents, layer, placeholders, codes.device)
        )
        replaced = {contents.inventory.linears[name].source for name in layer.weights}
        for name in replaced | changed.keys():
            del remaining[name]
    if contents.head:
        remaining.pop(inventory.head.weight, None)
    if contents.head or (is_tied(config) and own_head(remaining)):
        # If the config stayed tied, some loaders would replace the head with the embeddings.
        config = untied(config)
    if not config.get("architectures"):
        # Servers choose the model class by `architectures`, whereas transformers uses `model_type`.
        config = config | {"architectures": [model_class(inventory.config).__name__]}
    for name in sorted(remaining):
        shards.add({name: read_plain(remaining[name])})
    shards.close()

    copy_small_files(source, folder)
    dtype = str(layout.default_dtype(contents)).removeprefix("torch.")
    write_json(folder / "config.json", with_dtype(config, dtype))
    layout.write_config(contents, folder)
    remove_local_paths(folder)


def _as_in_source(
    changed: Mapping[str, Tensor], inventory: Inventory, headers: dict[str, TensorInfo]
) -> dict[str, Tensor]:
    """Return the changed tensors under the source's names.

    Unquantized experts that a fold changed go back into their 3-D tensor, if the source has one.
    """
    tensors = {}
    for name, tensor in changed.items():
        if name in headers:
            tensors[name] = tensor
            continue
        stacked = inventory.linears[name.removesuffix(".weight")].source
        if stacked not in tensors:
            tensors[stacked] = read_plain(headers[stacked])
        view, whole = inventory.views[name], tensors[stacked]
        is_flipped = view.view(whole).shape != tensor.shape
        view.view(whole.mT if is_flipped else whole).copy_(tensor)
    return tensors


def _quantized_tensors(
    layout: ModuleType,
    contents: Contents,
    layer: LayerCodes,
    placeholders: list[str],
    device: torch.device,
) -> dict[str, Tensor]:
    weights, linears = dict(layer.weights), contents.inventory.linears
    fused = defaultdict(list)
    for name, weight in weights.items():
        fused[linears[name].fused].append(weight)
    siblings = {name: fused[linears[name].fused] for name in weights}
    if layer.head:
        head = contents.inventory.head.name
        weights[head], siblings[head] = layer.head, [layer.head]

    def packed(name: str) -> dict[str, Tensor]:
        tensors = layout.linear_tensors(
            contents, name, on_device(weights[name], device), siblings[name]
        )
        return {key: to_host(tensor) for key, tensor in tensors.items()}

    modules = {name: dict.fromkeys(placeholders, torch.ones(())) | packed(name) for name in weights}
    for name, (key, value) in layer.cache_scales.items():
        modules[name] = layout.cache_tensors(key, value)
    return {f"{name}.{key}": tensors[key] for name, tensors in modules.items() for key in tensors}


def _weight_bytes(folder: Path) -> int:
    files = {info.file for info in read_headers(folder).values()}
    return sum(file.stat().st_size for file in files)
