"""Check that the folder has every file that its settings name, and none that misleads a loader."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from quant_pipeline.checkpoint.file_names import MODULES, PARAMS
from quant_pipeline.checkpoint.files import read_json, read_object
from quant_pipeline.checkpoint.local_paths import without_local_paths
from quant_pipeline.checkpoint.source_files import ADAPTER, ModelFiles
from quant_pipeline.checkpoint.weight_files import INDEX, SINGLE, unindexed_weights
from quant_pipeline.engines.engine import Engine
from quant_pipeline.inspector.stored import StoredCheckpoint
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding

# These hold sentence-transformers' modules, prompts, similarity function and maximum length.
_PIPELINE = (MODULES, "config_sentence_transformers.json", "sentence_bert_config.json")
_COPY = "Copy it from the source unchanged."


def check_folder(checkpoint: StoredCheckpoint, engines: Sequence[Engine]) -> Iterator[Finding]:
    files, named = checkpoint.files, {engine.name for engine in engines}
    if not files.found.files:
        yield rules.WEIGHTS_KEPT.finding(
            "error" if "transformers" in named else "warning",
            INDEX,
            f"The folder has neither this index nor {SINGLE}, so transformers finds no weights.",
            "Restore the index.",
        )
    elif rival := _rival_weights(files):
        yield rules.WEIGHTS_KEPT.finding(
            "error" if "vllm" in named else "warning",
            rival,
            "vLLM loads weights through this file, but transformers uses "
            f"{files.found.index or files.found.first}. Only the latter was checked.",
            "Remove the files that an earlier save left behind.",
        )
    if ADAPTER in files.names:
        yield rules.CONFIG_KEPT.error(
            ADAPTER,
            "With peft installed, transformers applies an adapter to these weights, or fails if "
            "the adapter's weights are missing.",
            "Merge the adapter before quantizing, and leave its files out.",
        )
    if PARAMS in files.names and not any(
        "quantization" in key for key in read_object(checkpoint.folder / PARAMS)
    ):
        message = (
            "This file declares no quantization, and some vLLM versions prefer it to config.json."
        )
        yield rules.CONFIG_KEPT.warning(PARAMS, message, "Remove it.")
    for path in _module_folders(checkpoint):
        if not any(name.startswith(f"{path}/") for name in files.parts):
            yield rules.TOKENIZER_KEPT.warning(
                path, f"{MODULES} names this folder, but it is missing.", _COPY
            )


def compare_folders(checkpoint: StoredCheckpoint, source: StoredCheckpoint) -> Iterator[Finding]:
    # Custom model code is needed as long as the checkpoint's config still points to it.
    code = source.files.code if checkpoint.config.get("auto_map") else ()
    for name in source.files.others:
        if not (name in source.files.parts or name in _PIPELINE or name in code):
            continue
        if name not in checkpoint.files.others:
            message = (
                "The source has this file, but the checkpoint lacks it or no longer refers to it."
            )
            yield rules.TOKENIZER_KEPT.error(name, message, _COPY)
        elif name in source.files.parts and _differ(source.folder / name, checkpoint.folder / name):
            yield rules.TOKENIZER_KEPT.error(name, "This file differs from the source's.", _COPY)


def _rival_weights(files: ModelFiles) -> str | None:
    """Return a file from which vLLM would load other weights than transformers does, or None.

    vLLM follows the index if there is one, and otherwise reads every safetensors file except
    Mistral's `consolidated` copy. See `filter_duplicate_safetensors_files` in vLLM 0.35.0.
    """
    if INDEX in files.names:
        return None if INDEX in files.all else INDEX
    unread = (name for name in unindexed_weights(files.names) if name not in files.weights)
    return next((name for name in unread if not name.startswith("consolidated")), None)


def _module_folders(checkpoint: StoredCheckpoint) -> Iterator[str]:
    steps = read_json(checkpoint.folder / MODULES) if MODULES in checkpoint.files.names else None
    for step in steps if isinstance(steps, list) else ():
        # The Normalize module has no settings, so its folder is empty and git doesn't keep it.
        if isinstance(step, dict) and step.get("path") and "Normalize" not in str(step.get("type")):
            yield str(Path(str(step["path"])))


def _differ(ours: Path, theirs: Path) -> bool:
    """Compare two files, ignoring the JSON formatting and keys that saving again may add."""
    if ours.suffix != ".json":
        return ours.read_bytes() != theirs.read_bytes()
    before, after = (without_local_paths(read_json(file), file.name, ()) for file in (ours, theirs))
    if isinstance(before, dict) and isinstance(after, dict):
        return any(before[key] != after[key] for key in before.keys() & after.keys())
    return before != after
