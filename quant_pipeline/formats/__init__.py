"""The table of formats. A new one is an entry here."""

from dataclasses import replace

from quant_pipeline.errors import Refusal
from quant_pipeline.formats.format import E2M1, E4M3, INT4, SOURCE, Element, Format, Names

__all__ = ["FORMATS", "SOURCE", "Element", "Format", "get_format", "parse_format"]

FORMATS = {
    format.name: format
    for format in (
        # name, element, block, block scale, tensor scale, activations, wider candidate
        Format("fp8", E4M3, None, None, True, "static", SOURCE,
               Names("FP8", "float-quantized", "fp8")),
        Format("nvfp4", E2M1, 16, "e4m3", True, "blocks", "fp8",
               Names("NVFP4", "nvfp4-pack-quantized", "nvfp4")),
        Format("int4_awq", INT4, 128, "half", False, None, "fp8",
               Names("W4A16", "pack-quantized", "int4_awq")),
        # TensorRT-LLM has no dense kernel for MXFP4 activations, so ModelOpt's mxfp4 is W4A8.
        Format("mxfp4", E2M1, 32, "e8m0", False, "blocks", "mxfp8",
               Names("MXFP4", "mxfp4-pack-quantized", "w4a8_mxfp4_fp8")),
        Format("mxfp8", E4M3, 32, "e8m0", False, "blocks", SOURCE,
               Names("MXFP8", "mxfp8-quantized", "mxfp8")),
    )
}  # fmt: skip


def get_format(name: str, int4_group: int = 128) -> Format:
    format = FORMATS[name]
    return replace(format, block=int4_group) if format.is_integer else format


def parse_format(text: str) -> str:
    """The format's name, however the user spelled it."""
    name = text.strip().lower().replace("-", "_")
    if name not in FORMATS:
        raise Refusal(f"There is no format named {text!r}.", f"Choose from {', '.join(FORMATS)}.")
    return name
