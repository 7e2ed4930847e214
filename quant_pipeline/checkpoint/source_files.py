"""Which of a repository's files are the model, and whether they can be quantized at all."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from quant_pipeline.checkpoint.files import (
    REFETCH,
    folder_weights,
    no_model_at_top,
    read_header,
    read_json,
    read_object,
)
from quant_pipeline.checkpoint.parts import MODULES, is_part, named_parts
from quant_pipeline.checkpoint.weight_files import (
    INDEX,
    SINGLE,
    WEIGHTS_KEY,
    Read,
    TensorsIn,
    WeightFiles,
    find_weights,
    unindexed_weights,
)
from quant_pipeline.errors import Refusal
from quant_pipeline.fs.files import list_files

ADAPTER = "adapter_config.json"
MERGE_IT = "Merge it with peft's `merge_and_unload`, save that in a new folder, and give it."
SMALL_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py")
# What a tokenizer without a tokenizer.json may be built from, besides those.
VOCABULARIES = ("*.spm", "*.bpe", "*.codes", "*.vocab", "*.tokenizer", "tokenizer.model.*")
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
# Mistral's own config, which some vLLM releases prefer to config.json.
PARAMS = "params.json"
# These describe the source's weights, or an earlier quantization of them, and not an export's.
OTHER_CONFIGS = (
    *(PARAMS, "quantize_config.json", "quant_config.json", "quantization_config.json"),
    "hf_quant_config.json",
)


@dataclass(frozen=True)
class ModelFiles:
    # Everything that was listed, the model's or not.
    names: list[str]
    found: WeightFiles
    # The small files beside the weights, and the parts that they name.
    others: list[str]
    parts: list[str]

    @property
    def weights(self) -> list[str]:
        return self.found.files or unindexed_weights(self.names)

    @property
    def all(self) -> list[str]:
        index = [self.found.index] if self.found.index else []
        return sorted([*self.weights, *index, *self.others])


def is_paperwork(name: str) -> bool:
    """The model card and licence travel with a model, and change nothing that it computes."""
    return name.lower().startswith(("readme", "license", "licence", "notice"))


def model_files(
    names: Collection[str], path_of: Callable[[str], Path], tensors_in: TensorsIn | None = None
) -> ModelFiles:
    """The weights and what they need; no other copy of the weights, no extras.

    `path_of` is asked only for the few small files that say which the others are. Where it would
    download a file, `tensors_in` must read a safetensors header without doing so.
    """
    read = _reader(path_of)
    found = find_weights(names, read, tensors_in or (lambda name: read_header(path_of(name))))
    named = named_parts(names, read)
    weights = {SINGLE, INDEX, found.index, *(found.files or unindexed_weights(names))}
    visible = sorted(name for name in names if name not in weights and not _is_hidden(name))
    parts = [name for name in visible if is_part(name, named)]
    small = [name for name in visible if _is_small(name, names) and name not in parts]
    others = sorted(name for name in small + parts if not name.endswith(PICKLES))
    return ModelFiles(sorted(names), found, others, parts)


def local_files(folder: Path) -> ModelFiles:
    """Not every sub-folder is walked: a training run's folder holds many checkpoints."""
    read = _reader(folder.joinpath)
    names = {path.name for path in folder.iterdir() if path.is_file()}
    tops = {part.partition("/")[0] for part in named_parts(names, read)}
    for path in folder.iterdir():
        if path.is_dir() and is_part(f"{path.name}/", tops):
            names |= {f"{path.name}/{name}" for name in list_files(path)}
    found = folder_weights(folder)
    names |= {name for name in (found.index, *found.files) if name and (folder / name).is_file()}
    return model_files(names, folder.joinpath)


def _reader(path_of: Callable[[str], Path]) -> Read:
    return lambda name: (read_json if name == MODULES else read_object)(path_of(name))


def _is_hidden(name: str) -> bool:
    return "\\" in name or any(
        part[:1] in ("", ".") or part == "__pycache__" for part in name.split("/")
    )


def _is_small(name: str, names: Collection[str]) -> bool:
    if "/" in name or name.endswith(".index.json"):
        return False
    is_vocabulary = "tokenizer.json" not in names and any(map(Path(name).match, VOCABULARIES))
    return name.endswith(SMALL_FILES) or is_paperwork(name) or is_vocabulary


def refuse_unusable_files(model: str, names: Collection[str]) -> None:
    """What the names alone show."""
    if "config.json" in names:
        if not any(name.endswith(".safetensors") for name in names):
            raise _no_weights(model, names)
        return
    refuse_adapter(model, names)
    if below := [str(Path(name).parent) for name in names if name.endswith("/config.json")]:
        raise no_model_at_top(model, below)
    if not unindexed_weights(names):
        raise _no_weights(model, names)
    raise Refusal(f"{model} has no config.json.", "Give a model that transformers has saved.")


def refuse_adapter(model: str, names: Collection[str]) -> None:
    """`from_pretrained` applies one if peft is installed, and otherwise gives the bare base."""
    if ADAPTER in names:
        raise Refusal(
            f"{model} is an adapter, or holds one beside its base model.",
            f"{MERGE_IT} If the weights are merged already, or the base is what you want, "
            f"remove {ADAPTER}.",
        )


def refuse_unmerged_adapter(unloaded: Iterable[str]) -> None:
    if name := next((name for name in unloaded if ".lora_" in name), None):
        raise Refusal(
            f"The weights hold an adapter that transformers would ignore, such as {name}.",
            MERGE_IT,
        )


def refuse_unusable_source(model: str, files: ModelFiles) -> None:
    """A source must be all that `from_pretrained` would load, and none of it a pickle."""
    refuse_adapter(model, files.names)
    if missing := sorted({*files.weights} - {*files.names}):
        raise Refusal(f"The shard {missing[0]} of {model} is missing.", REFETCH)
    refuse_unusable_files(model, files.names)
    if not files.weights:
        raise _no_weights(model, files.names)
    if not files.found.files:
        raise Refusal(
            f"{model} has neither {SINGLE} nor {INDEX}, so transformers loads no weights from it.",
            f"Restore the index, or name the weights' file as `{WEIGHTS_KEY}` in config.json.",
        )
    converted = {Path(name).parent for name in files.parts if name.endswith(".safetensors")}
    for name in files.parts:
        if name.endswith(PICKLES) and Path(name).parent not in converted:
            raise Refusal(
                f"{model} needs {name}, a pickle, which can run code when read.",
                "If you trust it, convert it to safetensors.",
            )


def _no_weights(model: str, names: Iterable[str]) -> Refusal:
    if any(name.endswith(PICKLES) and "/" not in name for name in names):
        return Refusal(
            f"{model} holds its weights only as pickles, which can run code when read.",
            "If you trust it, convert it to safetensors with transformers' save_pretrained.",
        )
    if any(name.endswith(".gguf") for name in names):
        return Refusal(f"{model} holds only GGUF files.", "Give the model that they came from.")
    return Refusal(
        f"{model} holds no safetensors weights.",
        "Give the folder or repository that has config.json and the weights at its top.",
    )
