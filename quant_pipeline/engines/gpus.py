"""GPU names, as users type them, and their compute capabilities."""

import re

from quant_pipeline.errors import Refusal

GPUS = {
    7.0: ("v100", "volta"),
    7.5: ("t4", "turing"),
    8.0: ("a100", "a800", "a30", "ampere"),
    8.6: ("a10", "a10g", "a40", "a6000", "3090"),
    8.9: ("l4", "l40", "l40s", "4090", "ada"),
    9.0: ("h100", "h200", "h800", "h20", "gh200", "hopper"),
    10.0: ("b100", "b200", "gb200", "blackwell"),
    10.3: ("b300", "gb300"),
    12.0: ("5090", "pro6000"),
    12.1: ("gb10", "spark"),
}
_CAPABILITY = {name: capability for capability, names in GPUS.items() for name in names}


def parse_gpu(text: str) -> float:
    """Return the compute capability of `h100`, `NVIDIA H100 80GB HBM3`, `9.0` or `sm_90`."""
    typed = text.strip().lower()
    if match := re.fullmatch(r"(?:sm_?)?(1\d|[5-9])\.?(\d)[af]?", typed):
        return float(f"{match[1]}.{match[2]}")
    if re.fullmatch(r"1[0-2]|[7-9]", typed):
        return float(typed)
    for word in re.split(r"[\s_-]+", re.sub(r"rtx|(?<=pro)[\s_-]+", "", typed)):
        if word in _CAPABILITY:
            return _CAPABILITY[word]
    raise Refusal(
        f"Unknown GPU {text!r}.",
        f"Give --gpu a compute capability such as 9.0, or one of {', '.join(_CAPABILITY)}.",
    )
