"""A plugin that lets SGLang's official CUDA wheel run on any CPU.

This package runs in SGLang's environment, and shares no arithmetic with the rest of the project.
It patches private names, so it works only with the SGLang version in requirements.txt.
"""

import os
import sys
from typing import Any

# By default /health generates a token, and takes a second to answer.
SERVER_SETTINGS = {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"}
# The server imports these for images and audio, which are not emulated.
MEDIA_MODULES = ("sglang.srt.multimodal.exact_gpu_image_preprocess", "soundfile")


class _BeforeSglang:
    """An import hook that installs the shims just before SGLang is first imported."""

    def find_spec(self, name: str, *_: Any) -> None:
        if name == "sglang":
            sys.meta_path.remove(self)
            from quant_pipeline.serving.sglang_cpu import shims

            shims.install()


def await_sglang() -> None:
    """Prepare for SGLang's import. Every Python of the environment calls this as it starts."""
    # A virtual environment's .pth files may be read twice.
    if not any(isinstance(finder, _BeforeSglang) for finder in sys.meta_path):
        sys.meta_path.insert(0, _BeforeSglang())


def choose_platform() -> str | None:
    """Name the platform class. The loader probe takes SGLang's CUDA branches, and needs none."""
    if os.environ.get("QUANT_PIPELINE_LOADER_PROBE"):
        return None
    from quant_pipeline.serving.sglang_cpu import shims

    os.environ.update(SERVER_SETTINGS)
    sys.modules.update({name: shims.stand_in(name) for name in MEDIA_MODULES})
    return f"{__name__}.platform.TorchCpuPlatform"
