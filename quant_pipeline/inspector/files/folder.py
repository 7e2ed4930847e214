"""Whether the folder holds what its settings name, and nothing that would mislead a loader."""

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

# sentence-transformers' prompts, similarity and longest input.
_PIPELINE = (MODULES, "config_sentence_transformers.json", "sentence_bert_config.json")
_COPY = "Copy it from the source, unchanged."


def check_folder(checkpoint: StoredCheckpoint, engines: Sequence[Engine]) -> Iterator[Finding]:
    files, named = checkpoint.files, {engine.name for engine in engines}
    if not files.found.files:
        yield rules.WEIGHTS_KEPT.finding(
            "error" if "transformers" in named else "warning",
            INDEX,
            f"There is neither this nor {SINGLE}, so transformers finds no weights.",
            "Restore the index.",
        )
    elif rival := _rival_weights(files):
        yield rules.WEIGHTS_KEPT.finding(
            "error" if "vllm" in named else "warning",
            rival,
            f"vLLM goes by it, and transformers by {files.found.index or files.found.first}, "
            "which is what was checked.",
            "Remove the files that an earlier save left behind.",
        )
    if ADAPTER in files.names:
        yield rules.CONFIG_KEPT.error(
            ADAPTER,
            "With peft installed, transformers applies an adapter to these weights, or fails "
            "for want of one.",
            "Merge the adapter before quantizing, and leave its files out.",
        )
    if PARAMS in files.names and not any(
        "quantization" in key for key in read_object(checkpoint.folder / PARAMS)
    ):
        message = "It declares no quantization, and some vLLM releases prefer it to config.json."
        yield rules.CONFIG_KEPT.warning(PARAMS, message, "Remove it.")
    for path in _module_folders(checkpoint):
        if not any(name.startswith(f"{path}/") for name in files.parts):
            yield rules.TOKENIZER_KEPT.warning(
                path, f"{MODULES} names it, and it is missing.", _COPY
            )


def compare_folders(checkpoint: StoredCheckpoint, source: StoredCheckpoint) -> Iterator[Finding]:
    # A model's own code is needed for as long as the config points to it.
    code = source.files.code if checkpoint.config.get("auto_map") else ()
    for name in source.files.others:
        if not (name in source.files.parts or name in _PIPELINE or name in code):
            continue
        if name not in checkpoint.files.others:
            message = "The source has it, and the checkpoint lacks it or no longer names it."
            yield rules.TOKENIZER_KEPT.error(name, message, _COPY)
        elif name in source.files.parts and _differ(source.folder / name, checkpoint.folder / name):
            yield rules.TOKENIZER_KEPT.error(name, "It differs from the source's.", _COPY)


def _rival_weights(files: ModelFiles) -> str | None:
    """vLLM follows the index if there is one, and otherwise reads every safetensors file.

    Read in 0.35.0, `filter_duplicate_safetensors_files`. Mistral's second copy is set apart.
    """
    if INDEX in files.names:
        return None if INDEX in files.all else INDEX
    unread = (name for name in unindexed_weights(files.names) if name not in files.weights)
    return next((name for name in unread if not name.startswith("consolidated")), None)


def _module_folders(checkpoint: StoredCheckpoint) -> Iterator[str]:
    steps = read_json(checkpoint.folder / MODULES) if MODULES in checkpoint.files.names else None
    for step in steps if isinstance(steps, list) else ():
        # This one has no settings, so its folder is empty, and git drops it.
        if isinstance(step, dict) and step.get("path") and "Normalize" not in str(step.get("type")):
            yield str(Path(str(step["path"])))


def _differ(ours: Path, theirs: Path) -> bool:
    """Saving again may reformat settings and add keys."""
    if ours.suffix != ".json":
        return ours.read_bytes() != theirs.read_bytes()
    before, after = (without_local_paths(read_json(one), one.name, ()) for one in (ours, theirs))
    if isinstance(before, dict) and isinstance(after, dict):
        return any(before[key] != after[key] for key in before.keys() & after.keys())
    return before != after
