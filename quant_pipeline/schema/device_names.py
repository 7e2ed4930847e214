"""Parse the value of `--device`."""

import re

from quant_pipeline.errors import Refusal

MAX_RANKS = 64


def parse_devices(text: str) -> list[str]:
    """Return `["auto"]`, `["all"]`, or one device name for each rank."""
    names = [name.strip() for name in text.lower().split(",")]
    names = ["cuda:0" if name == "cuda" else re.sub(r":0+(?=\d)", ":", name) for name in names]
    are_gpus = all(re.fullmatch(r"cuda:[0-9]{1,4}", name) for name in names)
    if "cpu" in names and any(name.startswith("cuda") for name in names):
        raise Refusal(f"--device {text} mixes the CPU with GPUs.", "Name only GPUs, or only cpu.")
    if not (are_gpus or {*names} == {"cpu"} or names in (["auto"], ["all"])):
        raise Refusal(
            f"--device can't be {text!r}.",
            "Use auto, cpu or cuda:N. For several, use all or a list, such as cuda:0,cuda:1.",
        )
    if are_gpus and len({*names}) < len(names):
        raise Refusal(f"--device {text} names a GPU twice.", "Name each one once.")
    if len(names) > MAX_RANKS:
        raise Refusal(f"--device names {len(names)} devices.", f"Name at most {MAX_RANKS}.")
    return names
