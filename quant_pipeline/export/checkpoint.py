"""Export a checkpoint: the source's files, with the tensors that calibration changed replaced.

No model is loaded and saved again, so tensor names, unused weights and small files are kept.
"""

import importlib
import shutil
from collections import defaultdict, deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from quant_pipeline.calibration.codes import Codes, LayerCodes
from quant_pipeline.calibration.stacks import in_stacks, stacked
from quant_pipeline.checkpoint.config import experts_per_token, is_tied
from quant_pipeline.checkpoint.encoded import plain_headers, without_quantization
from quant_pipeline.checkpoint.files import TensorInfo, read_config, read_headers
from quant_pipeline.checkpoint.tied_head import own_head
from quant_pipeline.checkpoint.weight_files import WEIGHTS_KEY
from quant_pipeline.devices.copies import to_host
from quant_pipeline.engines.contract import COMPRESSED_TENSORS, MODELOPT, PLAIN_FP8, PLAIN_MXFP4
from quant_pipeline.engines.engine import Engine, parse_engine
from quant_pipeline.engines.serving import required_placeholders
from quant_pipeline.export.against_plan import Written
from quant_pipeline.export.checks import check_export
from quant_pipeline.export.contents import Contents
from quant_pipeline.export.shards import ShardWriter, shard_bytes
from quant_pipeline.export.small_files import (
    copy_small_files,
    remove_local_paths,
    untied,
    with_dtype,
    write_json,
)
from quant_pipeline.fs.background import Background
from quant_pipeline.models.decoding import read_plain
from quant_pipeline.models.inventory import Inventory, take_inventory
from quant_pipeline.models.mtp import stored_weights
from quant_pipeline.models.parameter_views import EXPERT_PARTS
from quant_pipeline.models.skeleton import model_class
from quant_pipeline.planning.bits import modelopt_extra_bits, plan_bits
from quant_pipeline.schema.facts import ExportFacts
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.schema.request import Request

# A layout's module is imported only when an engine needs it. Each defines `default_dtype`,
# `write_config`, and three functions that return tensors whose names are relative to their module:
# `stack_tensors` for the codes and block scales of a stack on the device, `linear_tensors` for each
# linear layer's other tensors, and `cache_tensors` if the layout can hold a KV cache's scales.
LAYOUTS = {
    COMPRESSED_TENSORS: "quant_pipeline.export.compressed",
    MODELOPT: "quant_pipeline.export.modelopt",
    PLAIN_FP8: "quant_pipeline.export.fp8",
    PLAIN_MXFP4: "quant_pipeline.export.mxfp4",
}


class Target(NamedTuple):
    layout: str
    engines: list[Engine]
    folder: Path


def export(
    request: Request, source: Path, codes: Path, layouts: dict[str, str], out: Path, device: str
) -> Outcome:
    """Write `out/LAYOUT` for each engine's layout, and check the files."""
    fitted, readers = Codes(codes, device=device), defaultdict(list)
    for engine, layout in layouts.items():
        readers[out / layout].append(parse_engine(engine))
    targets = [Target(folder.name, engines, folder) for folder, engines in readers.items()]
    with closing(write_parts(source, fitted, targets)) as parts:
        checks = check_export(request, source, fitted, readers, device, parts)
    inventory = take_inventory(source)
    extra = modelopt_extra_bits(inventory, fitted.plan) if MODELOPT in layouts.values() else 0
    facts: ExportFacts = {
        "bits": plan_bits(inventory, fitted.spec, fitted.plan) + extra,
        "bytes": max(map(_weight_bytes, readers)),
        "source_bytes": _weight_bytes(source),
        "layouts": layouts,
    }
    if experts_per_token(inventory.config.to_dict()):
        facts["active_bits"] = plan_bits(inventory, fitted.spec, fitted.plan, active=True) + extra
    return Outcome(facts, checks)


def write_checkpoint(
    source: Path, codes: Codes, layout_name: str, engines: list[Engine], folder: Path
) -> None:
    """Write one layout without checking it."""
    deque(write_parts(source, codes, [Target(layout_name, engines, folder)]), maxlen=0)


def write_parts(
    source: Path, codes: Codes, targets: Sequence[Target]
) -> Generator[Written, None, None]:
    """Write every layout in one pass over the codes, and yield each part once it is on the disk.

    The caller's work on a part runs beside the writing of the next shard. The checkpoints are whole
    once the generator is exhausted.
    """
    inventory, remaining = take_inventory(source), plain_headers(source)
    layouts = [_begin(source, codes, inventory, remaining, target) for target in targets]
    if codes.spec.head:
        remaining.pop(inventory.head.weight, None)
    limit = shard_bytes(_part_sizes(codes, inventory, remaining))
    # The codes of each part that has been added to the shards, and not yet yielded.
    waiting: deque[LayerCodes | None] = deque()

    def written() -> Iterator[Written]:
        while all(writer.written for writer in shards):
            yield Written(waiting.popleft(), {w.folder: w.written.popleft() for w in shards})

    with ExitStack() as threads:
        shards = [
            ShardWriter(t.folder, limit, threads.enter_context(Background())) for t in targets
        ]
        for index in range(codes.layer_count):
            waiting.append(layer := codes.layer(index))
            changed = _as_in_source(layer.tensors, inventory, remaining)
            for writer, (layout, contents) in zip(shards, layouts, strict=True):
                writer.add(changed | _quantized_tensors(layout, contents, layer, codes.device))
            for name in {inventory.linears[name].source for name in layer.weights} | changed.keys():
                del remaining[name]
            del layer, changed
            yield from written()
        if mtp := codes.mtp():
            waiting.append(layer := LayerCodes(mtp))
            for writer, (layout, contents) in zip(shards, layouts, strict=True):
                writer.add(_quantized_tensors(layout, contents, layer, codes.device))
            for name in stored_weights(mtp, remaining):
                del remaining[name]
        for name in sorted(remaining):
            waiting.append(None)
            copied = {name: read_plain(remaining[name])}
            for writer in shards:
                writer.add(copied)
            yield from written()
        for writer in shards:
            writer.finish()
        yield from written()
    for writer in shards:
        writer.name_files()
        remove_local_paths(writer.folder)


def _begin(
    source: Path, codes: Codes, inventory: Inventory, headers: dict[str, TensorInfo], target: Target
) -> tuple[ModuleType, Contents]:
    """Write a layout's small files, which the checks need in order to read any of its tensors."""
    layout, folder = importlib.import_module(LAYOUTS[target.layout]), target.folder
    config = without_quantization(read_config(source))
    config.pop(WEIGHTS_KEY, None)  # The export uses the standard file names.
    matrices = [
        name.removesuffix(".weight")
        for name, info in sorted(headers.items())
        if name.endswith(".weight") and len(info.shape) == 2
    ]
    # A server looks up stacked experts in the ignore list under the name of expert 0.
    matrices += [
        f"{parent}.0.{part}"
        for name in inventory.unloaded
        for parent, _, leaf in [name.rpartition(".")]
        if parent.endswith(".experts") and len(headers[name].shape) == 3
        for part in EXPERT_PARTS.get(leaf, (leaf,))
    ]
    formats = codes.spec.schemes(codes.plan)
    mtp = {name: weight.format for name, weight in codes.mtp().items()}
    contents = Contents(
        config, inventory, codes.spec, formats, matrices, target.engines, target.layout, mtp=mtp
    )
    if contents.head or (is_tied(config) and own_head(headers)):
        # If the config stayed tied, some loaders would replace the head with the embeddings.
        config = untied(config)
    if not config.get("architectures"):
        # Servers choose the model class by `architectures`, whereas transformers uses `model_type`.
        config = config | {"architectures": [model_class(inventory.config).__name__]}

    # Remove any shards that an interrupted export left behind.
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    copy_small_files(source, folder)
    dtype = str(layout.default_dtype(contents)).removeprefix("torch.")
    write_json(folder / "config.json", with_dtype(config, dtype))
    layout.write_config(contents, folder)
    return layout, contents


def _part_sizes(codes: Codes, inventory: Inventory, headers: dict[str, TensorInfo]) -> list[float]:
    """Estimate the bytes of each decoder layer's codes, and then of each copied tensor."""
    layers, copied = [0.0] * codes.layer_count, dict(headers)
    for name, format in codes.spec.schemes(codes.plan).items():
        linear = inventory.linears[name]
        layers[linear.layer] += linear.rows * linear.columns * format.weights.bits / 8
        copied.pop(linear.source, None)
    return layers + [info.end - info.start for _, info in sorted(copied.items())]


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
        stored = inventory.linears[name.removesuffix(".weight")].source
        if stored not in tensors:
            tensors[stored] = read_plain(headers[stored])
        view, whole = inventory.views[name].inside(inventory.views[stored]), tensors[stored]
        is_flipped = view.view(whole).shape != tensor.shape
        view.view(whole.mT if is_flipped else whole).copy_(tensor)
    return tensors


def _quantized_tensors(
    layout: ModuleType, contents: Contents, layer: LayerCodes, device: torch.device
) -> dict[str, Tensor]:
    weights, fused = dict(layer.weights), defaultdict(list)
    for name, weight in weights.items():
        fused[contents.fused(name)].append(weight)
    siblings = {name: fused[contents.fused(name)] for name in weights}
    if layer.head:
        head = contents.inventory.head.name
        weights[head], siblings[head] = layer.head, [layer.head]

    required = (required_placeholders(engine, contents.config) for engine in contents.engines)
    placeholders = {name: torch.ones(()) for names in required for name in names}
    modules = {
        name: placeholders | layout.linear_tensors(contents, name, weight, siblings[name])
        for name, weight in weights.items()
    }
    for names in in_stacks(weights, device):
        packed = layout.stack_tensors(contents, stacked([weights[n] for n in names], device))
        for key, stack in packed.items():
            for name, tensor in zip(names, to_host(stack), strict=True):
                modules[name][key] = tensor
    if contents.layout == PLAIN_MXFP4:
        return layout.stacked_experts(contents, modules)
    for name, (key, value) in layer.cache_scales.items():
        modules[name] = layout.cache_tensors(key, value)
    return {f"{name}.{key}": tensors[key] for name, tensors in modules.items() for key in tensors}


def _weight_bytes(folder: Path) -> int:
    files = {info.file for info in read_headers(folder).values()}
    return sum(file.stat().st_size for file in files)
