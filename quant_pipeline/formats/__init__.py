"""The quantization formats that users can ask for. To add one, add a row to `FORMATS`."""

from dataclasses import dataclass, replace
from functools import cache

from quant_pipeline.errors import Refusal
from quant_pipeline.formats.scheme import (
    DYNAMIC_MXFP4,
    DYNAMIC_MXFP8,
    FP8,
    FP8_BLOCKS,
    FP8_GROUPS,
    FP8_ROWS,
    FP8_TOKENS,
    INT4_AWQ,
    INT4_FOR_FP8,
    MXFP4,
    MXFP8,
    NVFP4,
    W4A8_AWQ,
    W4A8_MXFP4,
    Quantizer,
    Scheme,
)

# Used in place of a format name for a layer that stays unquantized, in the source model's dtype.
SOURCE = "source"


@dataclass(frozen=True, kw_only=True)
class Format(Scheme):
    # The format's preset name in compressed-tensors, and its name in ModelOpt.
    preset: str
    modelopt: str
    # The higher-precision format that a mixed-precision search may promote a layer to.
    wider: str = SOURCE
    # The scheme that these weights have in ModelOpt's layout, if it differs from this one.
    in_modelopt: Scheme | None = None

    @property
    def calibrated_inputs(self) -> Quantizer | None:
        """Return the activation quantizer for which any layout stores an input scale."""
        inputs = (scheme.inputs for scheme in (self, self.in_modelopt) if scheme)
        return next(
            (quantizer for quantizer in inputs if quantizer and quantizer.global_scale), None
        )


# MXFP4 without activation quantization, which is what `mxfp4` gives gpt-oss's experts. It can't be
# asked for, because in the other layouts vLLM and TensorRT-LLM quantize the activations anyway.
MXFP4A16 = Format("mxfp4a16", MXFP4, None, preset="MXFP4A16", modelopt="w4a16_mxfp4")


class _Formats(dict[str, Format]):
    """Lists the formats that users can ask for, and also looks up one that only plans hold."""

    def __missing__(self, name: str) -> Format:
        return {MXFP4A16.name: MXFP4A16}[name]


FORMATS = _Formats(
    (format.name, format)
    for format in (
        Format("fp8", FP8, FP8, preset="FP8", modelopt="fp8"),
        Format("nvfp4", NVFP4, NVFP4, preset="NVFP4", modelopt="nvfp4", wider="fp8"),
        Format("int4_awq", INT4_AWQ, None, preset="W4A16", modelopt="int4_awq", wider="fp8"),
        Format("mxfp4", MXFP4, DYNAMIC_MXFP4, preset="MXFP4", modelopt="w4a8_mxfp4_fp8",
               wider="mxfp8", in_modelopt=W4A8_MXFP4),
        Format("mxfp8", MXFP8, DYNAMIC_MXFP8, preset="MXFP8", modelopt="mxfp8"),
        Format("fp8_dynamic", FP8_ROWS, FP8_TOKENS, preset="FP8_DYNAMIC", modelopt="fp8_pc_pt"),
        Format("fp8_block", FP8_BLOCKS, FP8_GROUPS, preset="FP8_BLOCK", modelopt="fp8_pb_wo"),
        Format("nvfp4a16", NVFP4, None, preset="NVFP4A16", modelopt="w4a16_nvfp4",
               wider="fp8_dynamic"),
        Format("w4a8", INT4_FOR_FP8, FP8_TOKENS, preset="W4AFP8", modelopt="w4a8_awq",
               wider="fp8_dynamic", in_modelopt=W4A8_AWQ),
    )
)  # fmt: skip
# The formats that `all` selects. Scripts and watch lists rely on this list, so don't extend it.
ALL = ("fp8", "nvfp4", "int4_awq", "mxfp4", "mxfp8")


@cache
def with_group(format: Format, group: int) -> Format:
    """Set the group size of weight-only int4. Other formats have fixed blocks and are unchanged."""
    weights = replace(format.weights, block=(1, group))
    return replace(format, weights=weights) if format.weights == INT4_AWQ else format


def parse_format(text: str) -> str:
    """Return the canonical name of a format, ignoring letter case and hyphens."""
    name = text.strip().lower().replace("-", "_")
    if name not in FORMATS:
        raise Refusal(f"There is no format named {text!r}.", f"Choose from {', '.join(FORMATS)}.")
    return name
