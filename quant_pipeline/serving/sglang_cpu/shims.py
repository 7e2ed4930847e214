"""Let SGLang be imported without the libraries that only a GPU, images or audio need."""

import functools
import importlib
import importlib.metadata
import importlib.util
import os
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

SETTINGS = {
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "SGLANG_HOST_IP": "127.0.0.1",
    "TORCHDYNAMO_DISABLE": "1",
}
ABSENT = {"triton", "sgl_kernel", "torchvision", "torchaudio", "gguf"}


@functools.cache
def install() -> None:
    """Stand in for the absent libraries. This must come before SGLang's first import."""
    os.environ.update(SETTINGS)
    # These look for Triton and torchvision as they are imported, and must not find a stand-in.
    for name in ("compressed_tensors", "torch._dynamo", "transformers.modeling_utils"):
        importlib.import_module(name)
    importlib.import_module("transformers.models.auto.processing_auto")
    # SGLang reads JSON with meteorjson, and uses only the interface that it shares with orjson.
    sys.modules["meteorjson"] = importlib.import_module("orjson")
    sys.modules["vllm"] = None  # type: ignore[assignment]
    sys.meta_path.insert(0, _StandIns())  # type: ignore[arg-type]
    importlib.import_module("triton.language")


def stand_in(name: str) -> Any:
    """Return a module that has every attribute, and whose functions act as plain decorators."""
    return _sglangs_stubs()._MockModule(name)


@functools.cache
def _sglangs_stubs() -> Any:
    """Load the stand-ins that SGLang ships for Apple silicon, without importing its package."""
    file = importlib.metadata.distribution("sglang").locate_file("sglang/_platform_stubs.py")
    spec = importlib.util.spec_from_file_location("_sglang_stubs", str(file))
    assert spec and spec.loader
    stubs: Any = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = stubs
    spec.loader.exec_module(stubs)
    stubs._StubBase = _AnyAttribute("_StubBase", (), {"__init__": lambda *_, **__: None})
    return stubs


class _AnyAttribute(type):
    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return stand_in(name)


class _Constexpr(int):
    """Triton's compile-time constant, with which SGLang also computes outside its kernels."""

    def __new__(cls, value: Any) -> Any:
        return super().__new__(cls, value) if isinstance(value, int) else value

    @property
    def value(self) -> int:
        return int(self)


class _StandIns(Loader):
    """Supplies an absent library once SGLang asks for it. Other libraries see that it's missing."""

    def __init__(self) -> None:
        self.supplied = {"triton"}

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        library = name.partition(".")[0]
        if library in ABSENT and _importer().startswith("sglang."):
            self.supplied.add(library)
        return ModuleSpec(name, self, is_package=True) if library in self.supplied else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module, stubs = stand_in(spec.name), _sglangs_stubs()
        module.__version__ = "3.5.0"
        if spec.name == "triton.language":
            module.constexpr = _Constexpr
        if spec.name == "triton":
            module.cdiv, module.Config = stubs._cdiv, stubs._Config
            module.next_power_of_2 = stubs._next_power_of_2
        return module

    def exec_module(self, module: ModuleType) -> None:
        pass


def _importer() -> str:
    """Return the name of the module whose import statement is running."""
    frame = sys._getframe(2)
    while frame.f_back and "importlib" in frame.f_globals.get("__name__", ""):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "")
