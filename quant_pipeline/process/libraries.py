"""The installed libraries whose versions can change a result, grouped by what they do."""

import importlib.metadata
from collections.abc import Iterable
from contextlib import suppress

PIPELINE = "quant-pipeline"
# These build a model and run its layers. transformers uses the optional ones if it finds them.
RUNTIME = (
    *("torch", "transformers", "safetensors", "numpy"),
    *("kernels", "flash-attn", "flash-linear-attention", "fla-core", "causal-conv1d", "mamba-ssm"),
)
# These compile the GPTQ solver's inner loop, on each kind of device.
COMPILERS = {"cpu": ("numba", "llvmlite"), "cuda": ("triton",)}
TOKENIZING = ("transformers", "tokenizers", "jinja2", "sentencepiece", "tiktoken", "mistral-common")
READING = ("datasets", "pyarrow", "numpy")
IMAGES = ("pillow", "torchvision", "timm")
PACKING = ("compressed-tensors", "nvidia-modelopt", "ml-dtypes", "scipy")
LOADING = ("compressed-tensors", "accelerate")
SEARCHING = ("scipy",)
AUTO_QUANTIZE = ("nvidia-modelopt", "accelerate")
SCORING = ("lm-eval", "evaluate", "sacrebleu", "rouge-score", "scikit-learn", "nltk", "regex")
REPORTING = (PIPELINE, "jinja2", "matplotlib", "numpy", "pyyaml", "huggingface-hub")

EVERY = (
    *(*RUNTIME, *COMPILERS["cpu"], *COMPILERS["cuda"], *TOKENIZING, *READING, *IMAGES),
    *(*PACKING, *LOADING, *SEARCHING, *AUTO_QUANTIZE, *SCORING, *REPORTING),
)


def versions(libraries: Iterable[str]) -> dict[str, str]:
    """Return the version of each library that is installed, without importing any."""
    installed = {}
    for name in dict.fromkeys(libraries):
        with suppress(importlib.metadata.PackageNotFoundError):
            installed[name] = importlib.metadata.version(name)
    return installed
