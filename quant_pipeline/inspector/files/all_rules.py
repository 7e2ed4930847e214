"""Run all of the checks in this package."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from quant_pipeline.engines.engine import Engine
from quant_pipeline.inspector.files.against_source import compare_configs, compare_tensors
from quant_pipeline.inspector.files.engine_contract import (
    check_dtype,
    check_formats,
    check_rotations,
    reads_layout,
)
from quant_pipeline.inspector.files.engine_mapping import check_mapping
from quant_pipeline.inspector.files.exclusions import check_exclusions
from quant_pipeline.inspector.files.folder import check_folder, compare_folders
from quant_pipeline.inspector.files.fusion import check_fusion
from quant_pipeline.inspector.files.known_writers import check_awq_fold
from quant_pipeline.inspector.files.kv_cache import check_kv_cache
from quant_pipeline.inspector.files.reconcile import check_tied_head
from quant_pipeline.inspector.files.scales import Scales
from quant_pipeline.inspector.files.shards import check_shards, check_widths
from quant_pipeline.inspector.files.structure import check_completeness, check_config, check_names
from quant_pipeline.inspector.files.tensors import check_tensors, is_well_formed
from quant_pipeline.inspector.files.tokenizer import check_tokenizer, compare_tokenizers
from quant_pipeline.inspector.guard import guarded
from quant_pipeline.inspector.stored import StoredCheckpoint
from quant_pipeline.schema.deployment import Deployment
from quant_pipeline.schema.findings import Finding

# The checks that apply whatever the engine.
FOR_ANY_ENGINE = (
    check_tensors,
    check_kv_cache,
    check_names,
    check_completeness,
    check_config,
    check_awq_fold,
)


def check_files(
    checkpoint: StoredCheckpoint, engines: Sequence[Engine], deployment: Deployment
) -> Iterator[Finding]:
    """Run the file checks for each engine.

    With no engine, the config is interpreted as the library that defines its layout would.
    """
    tp, gpu = deployment.tp, deployment.gpu
    for engine in engines:
        yield from guarded(check_formats, checkpoint, engine, gpu)
    readers = [engine for engine in engines if reads_layout(checkpoint, engine)]
    for engine in readers:
        yield from guarded(check_mapping, checkpoint, engine, tp, gpu)
        yield from guarded(check_dtype, checkpoint, engine)
        yield from guarded(check_widths, checkpoint, engine, deployment)
    if not engines:
        yield from guarded(_check_stock_dtype, checkpoint)
    for check in FOR_ANY_ENGINE:
        yield from guarded(check, checkpoint)
    loaders: list[Engine | None] = [*readers] or [None]
    yield from guarded(_check_scales, checkpoint, loaders)
    for reader in loaders:
        yield from guarded(check_exclusions, checkpoint, reader)
        yield from guarded(check_rotations, checkpoint, reader, tp)
    if tp > 1 or any(engine.contract.shards for engine in readers):
        yield from guarded(check_shards, checkpoint, deployment)
    yield from guarded(check_tokenizer, checkpoint.folder)
    yield from guarded(check_folder, checkpoint, engines)
    yield from guarded(check_tied_head, checkpoint, engines)


def _check_stock_dtype(checkpoint: StoredCheckpoint) -> Iterator[Finding]:
    """Warn, when no engine is named, if a plain `from_pretrained` would fail in this dtype."""
    stock = check_dtype(checkpoint, Engine("transformers"))
    return (replace(finding, severity="warning") for finding in stock)


def _check_scales(
    checkpoint: StoredCheckpoint, loaders: Sequence[Engine | None]
) -> Iterator[Finding]:
    scales = Scales(checkpoint)
    yield from scales.findings
    for reader in loaders:
        yield from guarded(check_fusion, checkpoint, scales.scalars, reader)


def compare_files(
    checkpoint: StoredCheckpoint, source: StoredCheckpoint, tensors: bool = True
) -> Iterator[Finding]:
    """Compare the files with the source's. Pass `tensors=False` if the layout is unknown."""
    if tensors:
        yield from guarded(compare_tensors, checkpoint, source)
    yield from guarded(compare_configs, checkpoint, source)
    yield from guarded(compare_tokenizers, checkpoint.folder, source.folder)
    yield from guarded(compare_folders, checkpoint, source)


def is_decodable(checkpoint: StoredCheckpoint) -> bool:
    """Return whether the reader can dequantize every weight and apply every transform."""
    quantized = (name for name, linear in checkpoint.linears.items() if linear.is_quantized)
    return (
        not checkpoint.unreadable
        and all(name in checkpoint.known and is_well_formed(checkpoint, name) for name in quantized)
        and all(rotation.known for rotation in checkpoint.declared.rotations)
    )
