"""The kinds of damage. Each function edits a checkpoint and returns a description of the edit."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import torch
from safetensors.torch import load, save_file
from torch import Tensor

Tensors = dict[str, Tensor]
DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn)
DTYPES += (torch.uint8, torch.int8, torch.int32)


def swap(tensors: Tensors, random: Random) -> str:
    """Swap two tensors of equal shape and dtype or, half of the time, two whole modules."""
    parts: dict[str, list[str]] = {}
    whole = random.random() < 0.5
    for name in tensors:
        parts.setdefault(name.rpartition(".")[0] if whole else name, []).append(name)
    alike: dict[tuple, list[str]] = {}
    for part, names in parts.items():
        form = tuple((n.removeprefix(part), tensors[n].shape, tensors[n].dtype) for n in names)
        alike.setdefault(form, []).append(part)
    first, group = random.choice([(p, g) for g in alike.values() if len(g) > 1 for p in g])
    second = random.choice([part for part in group if part != first])
    for a, b in zip(parts[first], parts[second], strict=True):
        tensors[a], tensors[b] = tensors[b], tensors[a]
    return f"{first} with {second}"


def scale(tensors: Tensors, random: Random) -> str:
    """Multiply or divide a tensor by 1.04 to 16. Half of the factors are below 1.42."""
    name = random.choice([n for n, t in tensors.items() if t.is_floating_point() or "scale" in n])
    tensor, octaves = tensors[name], random.choice((-1, 1)) * 2 ** random.uniform(-4, 2)
    if tensor.is_floating_point():
        largest = torch.finfo(tensor.dtype).max
        changed = (tensor.float() * 2**octaves).clamp(-largest, largest)
    else:  # Integer scales are E8M0 exponents.
        octaves = round(octaves) or (1 if octaves > 0 else -1)
        changed = tensor.int() + octaves
    tensors[name] = changed.to(tensor.dtype)
    return f"{name} by {2**octaves:.3g}"


def transpose(tensors: Tensors, random: Random) -> str:
    """Transpose a matrix. Half of the time it keeps its shape, as with a wrong memory order."""
    name = random.choice([n for n, t in tensors.items() if t.ndim == 2 and min(t.shape) > 1])
    old, new = tensors[name], tensors[name].T.contiguous()
    tensors[name] = new.view(old.shape) if random.random() < 0.5 else new
    return f"{name} from {tuple(old.shape)} to {tuple(tensors[name].shape)}"


def drop(tensors: Tensors, random: Random) -> str:
    del tensors[name := random.choice(list(tensors))]
    return name


def retype(tensors: Tensors, random: Random) -> str:
    """Cast a tensor or, half of the time, reinterpret its bytes as another dtype of equal width."""
    old = tensors[name := random.choice(list(tensors))]
    others = [dtype for dtype in DTYPES if dtype != old.dtype]
    as_wide = [dtype for dtype in others if dtype.itemsize == old.itemsize]
    if random.random() < 0.5 and as_wide:
        tensors[name] = old.view(random.choice(as_wide))
        return f"{name} read as {tensors[name].dtype}"
    tensors[name] = old.float().to(random.choice(others))
    return f"{name} cast to {tensors[name].dtype}"


def rename(tensors: Tensors, random: Random) -> str:
    """Drop or misspell one part of a tensor's name, or replace it with a part of another name."""
    name = new = random.choice(list(tensors))
    while new in tensors:
        parts = name.split(".")
        at = random.randrange(len(parts))
        borrowed = random.choice(random.choice(list(tensors)).split("."))
        parts[at : at + 1] = random.choice(([], [f"{parts[at]}_1"], [borrowed]))
        new = ".".join(parts)
    tensors[new] = tensors.pop(name)
    return f"{name} to {new}"


def alter_config(folder: Path, random: Random) -> str:
    """Change or remove one value in the model's config or the quantization config."""
    files = sorted({folder / "config.json", *folder.glob("hf_quant_config.json")})
    configs = {file: json.loads(file.read_text()) for file in files}
    leaves = [(file, *leaf) for file in files for leaf in _leaves(configs[file], file.name)]
    file, path, parent, key = random.choice(leaves)
    old = parent[key]
    if old is None or random.random() < 0.25:
        del parent[key]
        done = f"{path} removed"
    else:
        parent[key] = _other_value(old, random)
        done = f"{path} from {old!r} to {parent[key]!r}"
    file.write_text(json.dumps(configs[file]))
    return done


def _leaves(parent: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    for key, value in parent.items() if isinstance(parent, dict) else enumerate(parent):
        if isinstance(value, dict | list):
            yield from _leaves(value, f"{path}:{key}")
        else:
            yield f"{path}:{key}", parent, key


# A string is replaced by another valid one from its row here. Other strings are misspelt.
_WORDS = (
    ("silu", "gelu", "relu"),
    ("bfloat16", "float16", "float32"),
    ("int", "float"),
    ("tensor", "channel", "group", "tensor_group", "token"),
    ("FP8", "NVFP4", "MXFP8", "W4A16_AWQ", "W4A8_MXFP4_FP8"),
    ("llama", "mistral", "gemma", "qwen3_moe"),
)


def _other_value(old: Any, random: Random) -> Any:
    if isinstance(old, bool):
        return not old
    if isinstance(old, int):
        return random.choice(sorted({old * 2, old // 2, old + 1} - {old}))
    if isinstance(old, float):
        return (old or 0.01) * random.choice((0.01, 0.5, 2, 100))
    words = next((words for words in _WORDS if old in words), (f"{old}_1",))
    return random.choice([word for word in words if word != old])


def _in_tensors(edit: Callable[[Tensors, Random], str], folder: Path, random: Random) -> str:
    file = folder / "model.safetensors"
    tensors = dict(sorted(load(file.read_bytes()).items()))
    done = edit(tensors, random)
    save_file(tensors, file, {"format": "pt"})
    return done


KINDS: dict[str, Callable[[Path, Random], str]] = {
    **{f.__name__: partial(_in_tensors, f) for f in (swap, scale, transpose, drop, retype, rename)},
    "config": alter_config,
}
