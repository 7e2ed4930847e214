"""Which of a repository's files are the model, and whether they can be quantized at all."""

from collections.abc import Collection, Iterable
from typing import Any

from quant_pipeline.errors import Refusal

INDEX = "model.safetensors.index.json"
TEMPLATES = "additional_chat_templates"
SMALL_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py")
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


def is_weights(name: str) -> bool:
    return name.endswith(".safetensors")


def is_paperwork(name: str) -> bool:
    """The model card and licence travel with a model, and change nothing that it computes."""
    return name.lower().startswith(("readme", "license", "licence", "notice"))


def model_files(names: Collection[str]) -> list[str]:
    """Safetensors and the small files beside them; no other copy of the weights, no extras."""
    chosen = [name for name in sorted(names) if _belongs(name)]
    if INDEX in chosen or "model.safetensors" in chosen:
        # Mistral's repositories hold the weights a second time, under other tensor names.
        return [name for name in chosen if not name.startswith("consolidated")]
    return chosen


def _belongs(name: str) -> bool:
    folder, _, file = name.rpartition("/")
    if folder not in ("", TEMPLATES) or file.startswith(".") or "\\" in file:
        return False
    if file.endswith(".index.json"):
        return file == INDEX
    return is_weights(file) or file.endswith(SMALL_FILES) or is_paperwork(file)


def refuse_unusable_files(model: str, names: Collection[str]) -> None:
    if not any(map(is_weights, model_files(names))):
        raise _no_weights(model, names)
    if "config.json" in names:
        return
    if "adapter_config.json" in names:
        raise Refusal(f"{model} is an adapter.", "Merge it into its base model, and give that.")
    raise Refusal(f"{model} has no config.json.", "Give a model that transformers has saved.")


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


def refuse_quantized(model: str, config: dict[str, Any], names: Collection[str]) -> None:
    parts = [config, config.get("text_config")]
    keys = ("quantization_config", "compression_config", "quantization")
    declared = any(isinstance(part, dict) and part.get(key) for part in parts for key in keys)
    if declared or "hf_quant_config.json" in names:
        raise Refusal(
            f"{model} is already quantized.",
            "Give the model that it was made from, or inspect it with `quant-pipeline check`.",
        )
