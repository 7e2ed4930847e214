"""Limits on calibration data, which are well above real use, and the refusals for them."""

from typing import Any

from rich.filesize import decimal

from quant_pipeline.errors import Refusal

MAX_ROW_CHARACTERS = 16_000_000
MAX_NESTING = 64
# `request.Options` limits the samples and the length; this limits their product.
MAX_TOKENS = 2**26


def refuse_too_many_tokens(samples: int, length: int) -> None:
    if samples * length > MAX_TOKENS:
        raise Refusal(
            f"{samples:,} samples of {length:,} tokens pass the limit of {MAX_TOKENS:,} tokens.",
            "Lower --samples or --length.",
        )


def row_too_long(place: str) -> Refusal:
    return Refusal(
        f"{place}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters.",
        "Look for a quote that is never closed, or split the text into several rows.",
    )


def nested_too_deeply(place: str) -> Refusal:
    return Refusal(
        f"{place}: the JSON is nested deeper than the limit of {MAX_NESTING} levels.",
        "Flatten the row, or remove it.",
    )


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [
            child
            for item in containers
            for child in (item.values() if isinstance(item, dict) else item)
        ]
    return True


def too_large_to_generate(needed: int, available: str, kind: type[Refusal] = Refusal) -> Refusal:
    """Return the refusal for `self` data when the model needs more memory than is `available`."""
    return kind(
        "To generate its own calibration data, the whole model must be loaded, which takes "
        f"{decimal(needed)}, and {available}.",
        "Give --calibration a file or a hub data set, which needs only one layer at a time.",
    )
