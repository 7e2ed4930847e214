"""Writes the table of vLLM's architectures from its own model classes. Runs in vLLM's environment.

`python -m tests.conformance.vllm_table FILE`; engines/model_classes.py describes the rows.
"""

import ast
import json
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

# What model files import for images and sound. Stand-ins make the table the same on any machine.
_ABSENT = ("torchvision", "torchaudio", "mistral_common", "timm", "cv2", "terratorch")


class _StandIns:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        is_media = re.match(r"transformers\.models\..*\.(image|video)_processing_", name)
        absent = is_media or name.partition(".")[0] in _ABSENT
        return ModuleSpec(name, self, is_package=True) if absent else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _StandIn(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


class _Anything(type):
    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return MagicMock()


class _StandIn(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        is_class = name[0].isupper() and not name.isupper()
        return _Anything(name, (), {"__init__": lambda *_, **__: None}) if is_class else MagicMock()


def registered_models() -> dict[str, Any]:
    """vLLM's registry, set to give the classes for NVIDIA's GPUs."""
    os.environ |= {
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_PLUGINS": "",
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_OFFLINE": "1",
    }
    import vllm.model_executor.models.llama  # noqa: F401 (The kernels must see the real platform.)
    from vllm.model_executor.models.registry import ModelRegistry
    from vllm.platforms import current_platform

    sys.meta_path.insert(0, _StandIns())
    current_platform.is_cpu = lambda: False
    current_platform.is_cuda = current_platform.is_cuda_alike = _caller_picks_a_class
    return ModelRegistry.models


def _caller_picks_a_class() -> bool:
    """Only a model's package is told that there is CUDA. Other modules would load its kernels."""
    return bool(re.fullmatch(r"vllm\.models\.\w+", sys._getframe(1).f_globals["__name__"]))


def describe(cls: type) -> dict[str, Any]:
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
    from vllm.model_executor.layers.vocab_parallel_embedding import (
        ParallelLMHead,
        VocabParallelEmbedding,
    )

    from tests.conformance.vllm_constructors import CHOSEN_BY_CONFIG, QUANT_CONFIG, build

    if cls.__module__.startswith("vllm.model_executor.models.transformers"):
        return {"unread": "it runs transformers' class, and finds what to fuse by tracing that"}
    found = list(build(cls).walk())
    if any(module is CHOSEN_BY_CONFIG and "*" not in path for path, module in found):
        return {"renames": list(_renames(cls, True)), "wraps_text_model": True}
    modules = [(path, module) for path, module in found if module is not CHOSEN_BY_CONFIG]
    # A decoder is a list of layers that keep a cache. Towers keep none.
    caches = (path for path, module in modules if issubclass(module.cls, AttentionLayerBase))
    stacks = list(dict.fromkeys(path[: path.index("*") + 1] for path in caches if "*" in path))
    stacks = [stack for stack in stacks if "language_model" in stack] or stacks
    # A model may keep its layers under a second name.
    layers = [{module.cls for path, module in modules if path == stack} for stack in stacks]
    if not stacks or any(not other <= layers[0] for other in layers):
        return {"unread": "its constructors show no single stack of decoder layers"}
    stack = stacks[0]
    decoder = [(p[len(stack) :], m) for p, m in modules if p[: len(stack)] == stack[: len(p)]]
    given: dict[str, set[Any]] = defaultdict(set)
    for path, module in decoder:
        if module.quant_config is not None and module.cls is not VocabParallelEmbedding:
            given[".".join(path)] |= set(module.quant_config)
    row: dict[str, Any] = defaultdict(list)
    for name, configs in sorted(given.items()):
        kind = "quantizable" if configs == {QUANT_CONFIG} else "undecided"
        row["unquantized" if configs == {None} else kind].append(name)
    classes = list(dict.fromkeys(module.cls for _, module in decoder))
    leaves, fused = {path.rpartition(".")[2] for path in given}, defaultdict(set)
    for whole, member in (pair for each in classes for pair in _stacked(each)):
        whole, member = _leaf(whole), _leaf(member)
        if whole != member and whole in leaves:
            fused[whole].add(member)
    row["fused"] = {whole: sorted(fused[whole]) for whole in sorted(fused)}
    heads = (module for _, module in modules if module.cls is ParallelLMHead)
    row["plain_head"] = all(set(head.quant_config or ()) == {None} for head in heads)
    tables = [module for path, module in modules if path[-1:] == ("embed_tokens",)]
    # Other pipeline stages than the first get a placeholder.
    tables = [table for table in tables if table.cls.__name__ != "PPMissingLayer"]
    row["plain_embeddings"] = bool(tables) and all(
        set(table.quant_config or ()) == {None} for table in tables
    )
    row["renames"] = list(dict.fromkeys(r for each in classes for r in _renames(each, each is cls)))
    return {key: row[key] for key in sorted(row) if row[key]}


def _leaf(name: str) -> str:
    return name.strip(".").removesuffix(".weight").rpartition(".")[2]


def _stacked(cls: type) -> Iterator[tuple[str, str]]:
    """A matrix and one of its members, from each of the three places where classes list them."""
    from tests.conformance.vllm_constructors import class_body

    packed = getattr(cls, "packed_modules_mapping", None)
    for whole, members in packed.items() if isinstance(packed, dict) else ():
        yield from ((whole, member) for member in members)
    stacked = getattr(getattr(cls, "hf_to_vllm_mapper", None), "orig_to_new_stacked", {})
    yield from ((whole, member) for member, (whole, _) in stacked.items())
    for statement in (each for parent in cls.__mro__ for each in class_body(parent)):
        if "load" in getattr(statement, "name", "") or "mapping" in getattr(statement, "name", ""):
            for node in ast.walk(statement):
                match node:
                    case ast.Tuple([ast.Constant(str(whole)), ast.Constant(str(member)), _]):
                        yield whole, member


def _renames(cls: type, is_root: bool) -> Iterator[tuple[str, str | None]]:
    """As regular expressions, in the order in which vLLM applies them."""
    mapper = getattr(cls, "hf_to_vllm_mapper", None)
    for kind, form in {"regex": "{}", "substr": "{}", "prefix": "^{}", "suffix": "{}$"}.items():
        # An inner module's prefixes start from that module, above the decoder's layers.
        if is_root or kind != "prefix":
            for old, new in getattr(mapper, f"orig_to_new_{kind}", {}).items():
                if not callable(new):
                    yield form.format(old.pattern if kind == "regex" else re.escape(old)), new


def main(file: Path) -> None:
    names = defaultdict(list)
    for name, model in sorted(registered_models().items()):
        try:
            cls = model.load_model_cls()
        except Exception:
            row = {"unread": "its class can't be imported without a GPU's libraries"}
        else:
            row = describe(cls)
        names[json.dumps(row)].append(name)
    rows = (json.dumps({"architectures": own} | json.loads(row)) for row, own in names.items())
    lines = ",\n".join(rows)
    file.write_text(f'{{"version": "{version("vllm")}", "classes": [\n{lines}\n]}}\n')


if __name__ == "__main__":
    main(Path(sys.argv[1]))
