"""Check that the checkpoint keeps the source's tensors and config."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from quant_pipeline.checkpoint.config import Config
from quant_pipeline.checkpoint.local_paths import without_local_paths
from quant_pipeline.checkpoint.tied_head import own_head
from quant_pipeline.inspector.layouts.declaration import FLOATS
from quant_pipeline.inspector.stored import LAYOUTS, StoredCheckpoint, natural_order
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding, Severity

# Config keys that quantization sets, or that describe how the model was saved.
_MAY_CHANGE = {
    "quantization_config",
    "compression_config",
    "quantization",
    "dtype",
    "torch_dtype",
    "transformers_version",
    "transformers_weights",
    "transformers.js_config",
    "_name_or_path",
    "use_cache",
}
# These affect only generation, and tools often change them to match the tokenizer.
_TOKEN_IDS = ("pad_token_id", "bos_token_id", "eos_token_id")
_ABSENT = "absent"


def compare_tensors(checkpoint: StoredCheckpoint, source: StoredCheckpoint) -> Iterator[Finding]:
    """Report tensors that were lost, added, renamed, reshaped or cast since the source."""
    before = {name: info.shape for name, info in source.headers.items()}
    after = logical_shapes(checkpoint)
    for name, shape in before.items():
        if after.get(name) not in (None, shape):
            yield rules.TENSORS_MATCH_SCHEME.error(
                name, f"Its shape is {after[name]}, but the source's is {shape}."
            )
        elif name in after and _lost_its_type(checkpoint, source, name):
            yield rules.TENSORS_MATCH_SCHEME.error(
                name,
                f"This tensor is {checkpoint.headers[name].dtype} with no scale, but the source's "
                f"is {source.headers[name].dtype}.",
            )
    lost = {name: shape for name, shape in before.items() if name not in after}
    new = {name: shape for name, shape in after.items() if name not in before}
    unknown = {_experts(name) for name in checkpoint.unreadable} - {None}
    explained_experts = _restacked_experts(lost, new) | unknown
    # A head that duplicates the embeddings is optional, and loaders recompute rotary tables.
    optional = ("inv_freq",) if own_head(source.headers) else ("inv_freq", "lm_head.weight")

    def unexplained(names: Iterable[str]) -> list[str]:
        remaining = (
            n for n in names if not n.endswith(optional) and _experts(n) not in explained_experts
        )
        return sorted(remaining, key=natural_order)

    added = dict.fromkeys(unexplained(new))
    by_ending = {_ending(name): name for name in added}
    for name in unexplained(lost):
        if renamed := by_ending.pop(_ending(name), None):
            del added[renamed]
            yield rules.TENSOR_NAMES.error(renamed, f"The source names this tensor {name}.")
        else:
            yield rules.WEIGHTS_KEPT.error(
                name, "The source has this tensor, but the checkpoint does not."
            )
    for name in added:
        # A transform may store its matrix beside the layer that it rotates.
        rotates = checkpoint.declared.rotations and name.rsplit(".", 2)[0] in checkpoint.linears
        if not rotates and not name.endswith(("q_scale", "k_scale", "v_scale")):
            # Some tools add biases of zero.
            severity: Severity = "warning" if name.endswith("bias") else "error"
            yield rules.TENSOR_NAMES.finding(severity, name, "The source has no such tensor.")


def _lost_its_type(checkpoint: StoredCheckpoint, source: StoredCheckpoint, name: str) -> bool:
    """Return whether a float tensor was cast to below 16 bits, or to integers, without a scale.

    The weights of linear layers are exempt, because `check_tensors` covers them.
    """
    if name.endswith(".weight") and name.removesuffix(".weight") in checkpoint.linears:
        return False
    before, after = source.headers[name].dtype, checkpoint.headers[name].dtype
    return before in FLOATS and after not in (*FLOATS, "F64") and name not in checkpoint.unreadable


def logical_shapes(checkpoint: StoredCheckpoint) -> dict[str, tuple[int, ...] | None]:
    """Return each tensor's shape after dequantization, or None where the scheme is unknown."""
    shapes: dict[str, tuple[int, ...] | None] = {}
    for name, info in checkpoint.headers.items():
        module, _, leaf = name.rpartition(".")
        linear = checkpoint.linears.get(module)
        if linear is None or leaf == "bias" or not linear.is_quantized:
            shapes[name] = info.shape
        else:
            known = module in checkpoint.known
            shapes[f"{module}.weight"] = checkpoint.dimensions(module) if known else None
    return shapes


def _restacked_experts(lost: dict[str, Any], new: dict[str, Any]) -> set[str | None]:
    """Return the modules whose experts were only stacked into, or split from, 3-D tensors.

    Such a module has as many values in its lost tensors as in its new ones.
    """
    balance: Counter[str | None] = Counter()
    for sign, shapes in ((1, lost), (-1, new)):
        for name, shape in shapes.items():
            balance[_experts(name)] += sign * math.prod(shape or ())
    stacked = {_experts(name) for name, shape in (lost | new).items() if len(shape or ()) == 3}
    return {experts for experts in stacked if experts and balance[experts] == 0}


def _experts(name: str) -> str | None:
    """Return the parent module of an expert's tensor, or None for any other tensor.

    Granite stacks its experts under the names `input_linear` and `output_linear`, and Step under
    names such as `moe.up_proj`.
    """
    match = re.match(r"(.*?)\.(experts\.|((in|out)put_linear|(?<=\.moe\.)\w+_proj)\.weight$)", name)
    return match[1] if match else None


def _ending(name: str) -> tuple[str, ...]:
    """Return what a change of prefix leaves of a name: its indices and its last two parts."""
    parts = name.split(".")
    return (*filter(str.isdigit, parts), *parts[-2:])


def compare_configs(checkpoint: StoredCheckpoint, source: StoredCheckpoint) -> Iterator[Finding]:
    """Report changes to config.json, as errors if they can change what the model computes."""
    differences = list(_differences(source.config, checkpoint.config))
    if differences and (parsed_source := _parsed(source.folder)) is not None:
        # Saving adds defaults and moves keys, so compare the configs as transformers parses them.
        if (parsed := _parsed(checkpoint.folder)) is None:
            yield rules.CONFIG_KEPT.error(
                "config.json", "transformers can parse the source's config, but not this one."
            )
        else:
            differences = list(_differences(parsed_source, parsed))
    has_head = any(name.endswith("lm_head") for name in checkpoint.modules)
    portable = without_local_paths(source.config, "config.json", source.files.all)
    paths = {key for key, _, _ in _differences(source.config, portable)}
    for key, old, new in differences:
        # Ignore local paths in the source's config, which exports rightly remove.
        if key in paths:
            continue
        # Untying the embeddings is harmless as long as the checkpoint stores a head.
        untied = key.endswith("tie_word_embeddings") and not new and has_head
        if untied and checkpoint.method in LAYOUTS and checkpoint.quantized_head:
            yield rules.CONFIG_KEPT.info(
                f"config.json: {key}", "It is off, as a quantized head requires."
            )
            continue
        if untied and own_head(source.headers):
            message = "It is off, since the source's head differs from its embeddings."
            yield rules.CONFIG_KEPT.info(f"config.json: {key}", message)
            continue
        if key == "architectures" and old in (_ABSENT, None, []):
            yield rules.CONFIG_KEPT.info(
                f"config.json: {key}", f"The value is {new}. The source has none."
            )
            continue
        harmless = untied or key.endswith(_TOKEN_IDS) or new == _ABSENT
        yield rules.CONFIG_KEPT.finding(
            "warning" if harmless or (old == _ABSENT and "layer_types" not in key) else "error",
            f"config.json: {key}",
            f"The value is {str(new)[:80]}, but in the source it is {str(old)[:80]}.",
        )


def _differences(old: Config, new: Config, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    for key in sorted({*old, *new} - _MAY_CHANGE, key=str):
        before, after = old.get(key, _ABSENT), new.get(key, _ABSENT)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from _differences(before, after, f"{path}{key}.")
        elif before != after:
            yield f"{path}{key}", before, after


def _parsed(folder: Path) -> Config | None:
    from quant_pipeline.models.skeleton import load_config

    try:
        return load_config(folder).to_dict()
    except Exception:  # Each config class raises errors of its own.
        return None
