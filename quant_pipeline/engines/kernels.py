"""Warn when the target GPU has no fast kernels for a format."""

from collections.abc import Iterator, Mapping

from quant_pipeline.engines.contract import scheme_in
from quant_pipeline.engines.gpus import parse_gpu
from quant_pipeline.engines.serving import is_weight_only
from quant_pipeline.formats import Format
from quant_pipeline.formats.scheme import NVFP4, Quantizer
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding

# FP8 tensor cores first appear in Ada, and FP4 and MX tensor cores in Blackwell.
ADA, BLACKWELL = 8.9, 10.0


def slow_kernels(format: Format, layouts: Mapping[str, str], gpu: str) -> Iterator[Finding]:
    """Warn if `gpu` would run `format` without a speedup. `layouts` maps engines to layouts."""
    capability = parse_gpu(gpu)
    engines = [
        engine
        for engine, layout in layouts.items()
        if is_weight_only(engine, layout, scheme_in(layout, format), gpu)
    ]
    if format.inputs and capability < _first_tensor_cores(format.inputs):
        cause = "has no tensor cores for its activations, so it saves memory but not compute"
    elif engines:
        cause = f"runs it with 16-bit activations in {engines[0]}, so it saves only memory"
    elif format.weights is NVFP4 and not format.inputs and capability >= BLACKWELL:
        cause = "uses FP4 tensor cores only with FP4 activations, so it may be slower than bfloat16"
    else:
        return
    yield rules.FAST_KERNELS.warning(
        format.name,
        f"This format would run without fast kernels: --gpu {gpu} {cause}.",
        f"For speed on this GPU, start from {_fast_formats(capability)}.",
    )


def _first_tensor_cores(inputs: Quantizer) -> float:
    return BLACKWELL if inputs.element.bits == 4 or inputs.scale_type == "e8m0" else ADA


def _fast_formats(capability: float) -> str:
    if capability >= BLACKWELL:
        return "nvfp4 or fp8_dynamic"
    return (
        "fp8_dynamic" if capability >= ADA else "int4_awq, which is designed for 16-bit activations"
    )
