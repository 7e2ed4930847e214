"""Build a model's skeleton: its modules on the meta device, without weights."""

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

from quant_pipeline.checkpoint.config import DTYPE_KEYS, Config
from quant_pipeline.checkpoint.encoded import without_quantization
from quant_pipeline.checkpoint.files import read_config, weights_dtype
from quant_pipeline.errors import Refusal
from quant_pipeline.models.reference_kernels import use_reference_kernels
from quant_pipeline.process.context import set_to

_trusted = ContextVar("trust_remote_code", default=False)


def trusting_remote_code(trusted: bool) -> AbstractContextManager[None]:
    """Allow a model's remote code to run inside this block, if `trusted`."""
    return set_to(_trusted, trusted)


def remote_code_is_trusted() -> bool:
    return _trusted.get()


@contextmanager
def refusing_bad_config() -> Iterator[None]:
    """Turn errors into a refusal of the config. Model classes raise anything on a bad value."""
    try:
        yield
    except (Refusal, MemoryError):
        raise
    except Exception as error:
        if getattr(error, "errno", None):
            raise  # An OS error is the machine's fault, and not the config's.
        reason = f"{type(error).__name__}: {' '.join(str(error).split())[:300].rstrip('.')}"
        raise Refusal(
            f"transformers {transformers.__version__} can't build a model from this config.json "
            f"({reason}).",
            "Use the config.json that was saved with the weights, and check that it sets "
            "every size.",
        ) from error


@refusing_bad_config()
def load_config(folder: Path) -> Any:
    """Load the config of the unquantized model, even if the checkpoint is quantized."""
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
            f"transformers {transformers.__version__} has no model type "
            f"{raw.get('model_type')!r}, so it needs the model's own code.",
            "Read that code, then pass --trust-remote-code.",
        )
    if not known and not any(folder.rglob("*.py")) and "--" not in str(raw["auto_map"]):
        raise Refusal(
            f"The model type {raw.get('model_type')!r} needs the model's own code, and there are "
            "no Python files beside its config.json.",
            "Add the files that its `auto_map` names.",
        )
    if borrowed:
        values = {key: raw[key] for key in raw if key not in ("model_type", "auto_map")}
        config = borrowed.config_class.from_dict(without_quantization(values))
    else:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=not known)
    if "text_config" not in raw and {"text_config", "hidden_size"} <= vars(config).keys():
        # A multimodal class would ignore a decoder's sizes at the top level, and use its defaults.
        outer = {key: raw[key] for key in raw if key in ("architectures", *DTYPE_KEYS)}
        text = {key: raw[key] for key in raw if key not in ("architectures", "model_type")}
        config = type(config).from_dict(outer | {"text_config": text})
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    if not (config.dtype or config.get_text_config().dtype) and (dtype := weights_dtype(folder)):
        config.dtype = getattr(torch, dtype)
    return config


def borrowed_class(config: Config) -> Any:
    """Return the transformers class that a model of unknown type names in `architectures`.

    For example, Kimi K2 names DeepSeek-V3's class. Servers also go by that name, and never run the
    model's own copy of the code.
    """
    if config.get("model_type") in transformers.CONFIG_MAPPING or "auto_map" not in config:
        return None
    return getattr(transformers, str((config.get("architectures") or ["?"])[0]), None)


def names_a_foreign_class(config: Config) -> bool:
    """Return whether `architectures` names a class of another family than a known `model_type`."""
    if config.get("model_type") not in transformers.CONFIG_MAPPING:
        return False
    named = getattr(transformers, str((config.get("architectures") or ["?"])[0]), None)
    family = transformers.CONFIG_MAPPING[config["model_type"]].__module__.rpartition(".")[0]
    return named is not None and not named.__module__.startswith(f"{family}.")


def model_class(config: Any) -> Any:
    """Return the class that the checkpoint was saved from, which its tensor names match."""
    use_reference_kernels()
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
    """Build the model on the meta device. Computed buffers, such as RoPE tables, are real."""
    config = load_config(folder)
    dtype = config.dtype or config.get_text_config().dtype or torch.bfloat16
    with torch.device("meta"):
        # Eager experts run on any device, in the rare forms that `Layer` leaves to their module.
        model = model_class(config)._from_config(
            config, dtype=dtype, experts_implementation="eager"
        )
    _keep_in_float32(model, dtype)
    # Buffers that no file holds are computed by the model's own initializer, as on loading.
    for name, buffer in model.named_non_persistent_buffers():
        path, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(path), leaf, torch.empty_like(buffer, device="cpu"))
    # Mark the parameters as loaded, because initializing them is slow even on the meta device.
    for parameter in model.parameters():
        parameter._is_hf_initialized = True
    model.initialize_weights()
    return model.eval().requires_grad_(False)


def _keep_in_float32(model: Any, dtype: torch.dtype) -> None:
    """Cast to float32 the tensors that `from_pretrained` keeps in it, such as router biases."""
    if plan := model._get_dtype_plan(dtype):
        wide = core_model_loading.build_glob_alternation(list(plan))[0]
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and wide.search(name):
                tensor.data = tensor.data.float()


def text_model(model: Any) -> Any:
    """Return the model without its vision or audio encoders. The head may lie outside it."""
    return model if model.config.get_text_config() is model.config else model.get_decoder()


def output_head(model: Any) -> Any:
    head = model.get_output_embeddings() or text_model(model).get_output_embeddings()
    if head is None:
        cause = f"{type(model).__name__} has no output head."
        raise Refusal(cause, "Choose a model that generates text with a causal decoder.")
    return head


@refusing_bad_config()
def decoder_layers(model: Any) -> tuple[str, nn.ModuleList]:
    """Return the name and the module list of the decoder's layers."""
    text = model.config.get_text_config()
    # LongCat's `num_hidden_layers` counts each layer twice, so prefer `num_layers`.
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
    """Return a signature that is equal for layers that differ only in weight values and sizes."""
    switches = (
        f"{path}.{name}={value}"
        for path, module in layer.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, bool | str) and not name.startswith("_") and name != "training"
    )
    names = (name for name, _ in layer.named_parameters())
    return frozenset(re.sub(r"\.\d+\.", ".*.", trait) for trait in (*names, *switches))
