"""A vLLM plugin that lets the official CUDA wheel serve on any CPU.

vLLM's server, scheduler, loader and model code run unmodified, with torch code in place of the
kernels. This package runs in vLLM's environment, and shares no arithmetic with the rest of the
project. It patches private names, so it works only with the vLLM version in requirements.txt.
"""

import importlib.util
import os
import re
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from typing import Any

KERNELS = ("batch", "attention", "state_space", "linears", "experts", "speculation")
SETTINGS = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "TORCHDYNAMO_DISABLE": "1",
}
# Models import these modules for images and video, which are not emulated and need torchvision.
IMAGE_MODULES = r"transformers\.models\.(?!auto)\w+\.(image|video)_processing_(?!pil)\w+"


class NoImages(Loader):
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if re.fullmatch(IMAGE_MODULES, name) else None

    def exec_module(self, module: Any) -> None:
        module.__getattr__ = _stand_in


def _stand_in(name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)
    return type(name, (), {})


def choose_platform() -> str:
    """Prepare the process and name the platform class. vLLM calls this first in every process."""
    import torch

    os.environ.update(SETTINGS)
    # With AVX-512, AMX or Triton, vLLM takes branches that need compiled kernels.
    for name in vars(torch.cpu):
        if name.startswith(("_is_avx512", "_is_amx")):
            setattr(torch.cpu, name, lambda: False)
    sys.modules["triton"] = None  # type: ignore[assignment]
    if not importlib.util.find_spec("torchvision"):
        sys.meta_path.insert(0, NoImages())  # type: ignore[arg-type]
    return f"{__name__}.platform.TorchCpuPlatform"


def replace_kernels() -> None:
    for name in KERNELS:
        importlib.import_module(f"{__name__}.{name}")
