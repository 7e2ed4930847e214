"""A model's modules without its weights."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import core_model_loading

from quant_pipeline.checkpoint.config import Config
from quant_pipeline.checkpoint.encoded import without_quantization
from quant_pipeline.checkpoint.files import read_config, weights_dtype
from quant_pipeline.context import set_to
from quant_pipeline.errors import Refusal

_trusted = ContextVar("trust_remote_code", default=False)


def trusting_remote_code(trusted: bool) -> AbstractContextManager[None]:
    """A model's own code runs only inside this block, and only if `trusted`."""
    return set_to(_trusted, trusted)


def remote_code_is_trusted() -> bool:
    return _trusted.get()


@contextmanager
def refusing_bad_config() -> Iterator[None]:
    """A model's classes check little, and raise whatever their first use of a bad value does."""
    try:
        yield
    except (Refusal, MemoryError):
        raise
    except Exception as error:
        if getattr(error, "errno", None):
            raise  # The machine's fault.
        reason = f"{type(error).__name__}: {' '.join(str(error).split())[:300].rstrip('.')}"
        raise Refusal(
            f"transformers {transformers.__version__} can't build a model from this config.json "
            f"({reason}).",
            "Use the config.json that was saved with the weights, and check that it sets "
            "every size.",
        ) from error


@refusing_bad_config()
def load_config(folder: Path) -> Any:
    """That of the unquantized model, whatever its files hold."""
    raw = read_config(folder)
    borrowed = borrowed_class(raw)
    known = borrowed or raw.get("model_type") in transformers.CONFIG_MAPPING
    if not known and "auto_map" not in raw:
        raise Refusal(
            f"transformers {transformers.__version__} has no model type {raw.get('model_type')!r}.",
            "Check `model_type` in config.json.",
        )
    if not known and not _trusted.get():
        raise Refusal(
            f"The model type {raw.get('model_type')!r} needs the model's own code.",
            "Read that code, then pass --trust-remote-code.",
        )
    if borrowed:
        own = {key: raw[key] for key in raw if key not in ("model_type", "auto_map")}
        config = borrowed.config_class.from_dict(without_quantization(own))
    else:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=not known)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    if not (config.dtype or config.get_text_config().dtype) and (dtype := weights_dtype(folder)):
        config.dtype = getattr(torch, dtype)
    return config


def borrowed_class(config: Config) -> Any:
    """A class of transformers that a model of an unknown type names, as Kimi K2 does DeepSeek-V3's.

    Servers go by that name too, and never run the model's own copy of the code.
    """
    if config.get("model_type") in transformers.CONFIG_MAPPING or "auto_map" not in config:
        return None
    return getattr(transformers, str((config.get("architectures") or ["?"])[0]), None)


def model_class(config: Any) -> Any:
    """The class that the checkpoint was saved from, which is the one that its names fit."""
    if config.model_type not in transformers.CONFIG_MAPPING:
        reference = config.auto_map["AutoModelForCausalLM"]
        return transformers.dynamic_module_utils.get_class_from_dynamic_module(
            reference, config.name_or_path
        )
    declared = getattr(transformers, (config.architectures or ["?"])[0], None)
    multimodal: Any = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    text_only: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    found = declared or multimodal.get(type(config), None) or text_only.get(type(config), None)
    if found is None or config.is_encoder_decoder or not found.can_generate():
        raise Refusal(
            f"{(config.architectures or [config.model_type])[0]} is not a decoder-only "
            "language model.",
            "Choose a model that generates text with a causal decoder.",
        )
    return found


@refusing_bad_config()
def build_skeleton(folder: Path) -> Any:
    """Parameters are on the meta device. Computed buffers, such as rotary tables, are real."""
    config = load_config(folder)
    dtype = config.dtype or config.get_text_config().dtype or torch.bfloat16
    with torch.device("meta"):
        # Eager experts make one linear call an expert, which is what gets intercepted.
        model = model_class(config)._from_config(
            config, dtype=dtype, experts_implementation="eager"
        )
    _keep_in_float32(model, dtype)
    # Buffers that no file holds are computed by the model's own initializer, as on loading.
    for name, buffer in model.named_non_persistent_buffers():
        path, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(path), leaf, torch.empty_like(buffer, device="cpu"))
    model.initialize_weights()
    return model.eval().requires_grad_(False)


def _keep_in_float32(model: Any, dtype: torch.dtype) -> None:
    """What `from_pretrained` loads so, such as the biases that decide between experts."""
    if plan := model._get_dtype_plan(dtype):
        wide = core_model_loading.build_glob_alternation(list(plan))[0]
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and wide.search(name):
                tensor.data = tensor.data.float()


def text_model(model: Any) -> Any:
    """All but the towers. A head may lie outside it."""
    return model if model.config.get_text_config() is model.config else model.get_decoder()


def output_head(model: Any) -> Any:
    head = model.get_output_embeddings() or text_model(model).get_output_embeddings()
    if head is None:
        cause = f"{type(model).__name__} has no output head."
        raise Refusal(cause, "Choose a model that generates text with a causal decoder.")
    return head


@refusing_bad_config()
def decoder_layers(model: Any) -> tuple[str, nn.ModuleList]:
    """The decoder's stack of layers, and its name in the model."""
    text = model.config.get_text_config()
    # LongCat counts each layer's two halves in the other.
    depth = getattr(text, "num_layers", None) or text.num_hidden_layers
    inside = set(text_model(model).modules())
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == depth and module in inside:
            return name, module
    raise Refusal(
        f"{type(model).__name__} has no single stack of {depth} decoder layers.",
        "Only models that can be run one layer at a time are supported.",
    )


def layer_kind(layer: nn.Module) -> frozenset[str]:
    """The same for layers that differ only in their weights' values and sizes."""
    switches = (
        f"{path}.{name}={value}"
        for path, module in layer.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, bool | str) and not name.startswith("_") and name != "training"
    )
    names = (name for name, _ in layer.named_parameters())
    return frozenset(re.sub(r"\.\d+\.", ".*.", trait) for trait in (*names, *switches))
