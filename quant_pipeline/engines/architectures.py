"""Which of an engine's model classes a config asks for."""

import re
from collections.abc import Callable

from quant_pipeline.checkpoint.config import Config

Models = Callable[[Config], bool]

# Model types whose classes were read in every server, for what they fuse, rename and leave
# unquantized. Each stands for its text-only and its multimodal class.
ORDINARY = ("llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "mixtral", "gemma3")


def architecture(config: Config) -> str:
    """Engines go by the class that the config names, whatever its model type."""
    classes = config.get("architectures")
    return str(classes[0] if classes and isinstance(classes, list) else config.get("model_type"))


def one_of(*model_types: str) -> Models:
    families = set(map(family, model_types))
    return lambda config: family(architecture(config)) in families


def any_model(config: Config) -> bool:
    return True


def family(name: str) -> str:
    """`Qwen3MoeForCausalLM` and `qwen3_moe` give the same."""
    return re.sub(r"For(CausalLM|ConditionalGeneration)$|_text$|_", "", name).lower()
