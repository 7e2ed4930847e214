"""Match a model's config to the model class that an engine would choose for it."""

import re
from collections.abc import Callable

from quant_pipeline.checkpoint.config import Config

Models = Callable[[Config], bool]

# The model types whose classes we read in every server's source, to learn which layers they fuse,
# rename or skip. Each type covers both its text-only and its multimodal class.
ORDINARY = ("llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "mixtral", "gemma3")


def architecture(config: Config) -> str:
    """Return the class that the config names, by which engines choose, or else its model type."""
    classes = config.get("architectures")
    return str(classes[0] if classes and isinstance(classes, list) else config.get("model_type"))


def one_of(*model_types: str) -> Models:
    """Return a predicate that is true for the configs of any of these model types."""
    families = set(map(family, model_types))
    return lambda config: family(architecture(config)) in families


def any_model(config: Config) -> bool:
    return True


def no_model(config: Config) -> bool:
    return False


def family(name: str) -> str:
    """Normalize a class name or model type, so that `Qwen3MoeForCausalLM` equals `qwen3_moe`."""
    return re.sub(r"For(CausalLM|ConditionalGeneration)$|_text$|_", "", name).lower()
