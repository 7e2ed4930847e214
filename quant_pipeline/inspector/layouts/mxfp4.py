"""The `quant_method: mxfp4` layout, in which OpenAI publishes gpt-oss."""

import re
from dataclasses import replace

from quant_pipeline.checkpoint.config import Config
from quant_pipeline.checkpoint.encoded import one_expert
from quant_pipeline.checkpoint.files import TensorInfo
from quant_pipeline.engines.contract import PLAIN_MXFP4
from quant_pipeline.formats.scheme import MXFP4, Scheme
from quant_pipeline.inspector.layouts.declaration import Declaration, Expected, patterns

# This layout holds neither KV cache scales nor global scales.
CACHE_SCALES = ()
GLOBAL_SCALE = INPUT_GLOBAL_SCALE = ""

_SCHEME = Scheme("mxfp4", MXFP4)
_STACKED = re.compile(r"(.*\.experts)\.(\w+_proj)_(blocks|scales)")


def declare(config: Config) -> Declaration:
    return Declaration(
        PLAIN_MXFP4,
        # Engines quantize nothing but the routed experts, whatever the exclusion list says.
        lambda names: _SCHEME if ".experts." in names[0] else None,
        (_SCHEME,),
        patterns(config.get("modules_to_not_convert")),
        None,
    )


def by_expert(headers: dict[str, TensorInfo]) -> dict[str, TensorInfo]:
    """Describe the stacked codes and scales as a `weight` and a `weight_scale` for each expert."""
    described = {}
    for name, info in headers.items():
        match = _STACKED.fullmatch(name)
        is_codes = match and match[3] == "blocks"
        if not match or len(info.shape) != (4 if is_codes else 3):
            described[name] = info
            continue
        count, rows, blocks, *octets = info.shape
        flat = replace(info, shape=(count, rows, blocks * octets[0])) if is_codes else info
        leaf = "weight" if is_codes else "weight_scale"
        for expert in range(count):
            described[f"{match[1]}.{expert}.{match[2]}.{leaf}"] = one_expert(flat, expert, count)
    return described


def dimensions(scheme: Scheme, stored: tuple[int, int]) -> tuple[int, int]:
    return stored[0], 2 * stored[1]


def tensors(scheme: Scheme, rows: int, columns: int) -> dict[str, Expected]:
    return {
        "weight": Expected(("U8",), ((rows, columns // 2),)),
        "weight_scale": Expected(("U8",), (scheme.weights.scale_grid(rows, columns),)),
    }
