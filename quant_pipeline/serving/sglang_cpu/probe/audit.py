"""Find the parameters that a load left unfilled, and the tensors of the files that it used."""

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from quant_pipeline.serving.sglang_cpu.probe.tracing import Tracer

# SGLang has a default for these parameters, or doesn't use them.
OPTIONAL = r"g_idx|deepstack|\.[kv]_scale$"
# An MTP layer is given these by the model that it drafts for.
BORROWED = r"embed_tokens\.|lm_head\."


def fault(kind: str, subject: str, message: str) -> dict[str, str]:
    return {"kind": kind, "subject": subject, "message": message}


def unfilled(model: nn.Module, tracer: Tracer, mtp: bool) -> Iterator[dict[str, str]]:
    for name, parameter in model.named_parameters():
        if re.search(OPTIONAL, name) or (mtp and re.search(BORROWED, name)):
            continue
        if (share := _filled_share(parameter, tracer)) < 1:
            part = f"{1 - share:.0%} of " if share else ""
            whose = "its MTP layer's" if mtp else "its"
            yield fault("unfilled", name, f"It left {part}{whose} parameter {name} unfilled.")


def _filled_share(parameter: Tensor, tracer: Tracer) -> float:
    history = tracer.history(parameter)
    if history.stored or not parameter.numel():
        return 1
    regions = {write.target for write in history.writes if write.is_loaded}
    filled = sum(region.bytes for region in regions) if history.origins else 0
    return filled / (parameter.numel() * parameter.element_size())


def used(model: nn.Module, tracer: Tracer) -> set[str]:
    """Return the tensors of the files whose values reached the model."""
    return {
        name
        for module in model.modules()
        for value in (
            *module._parameters.values(),
            *module._buffers.values(),
            *vars(module).values(),
        )
        if isinstance(value, Tensor)
        for name in tracer.history(value).origins
    }


def misread(model: Any) -> Iterator[dict[str, str]]:
    """Find latent attention whose absorbed weights were cut from packed codes."""
    for name, module in model.named_modules():
        absorbed = getattr(module, "w_kc", None)
        if isinstance(absorbed, Tensor) and not absorbed.is_floating_point():
            message = f"It takes the packed codes of {name}.kv_b_proj for that layer's weights."
            yield fault("misread", f"{name}.kv_b_proj", message)
