"""When smoothing scales are folded into a model: by default, and before `fold` was an option."""

from collections.abc import Collection

from quant_pipeline.formats import FORMATS


def settled_fold(fold: bool | None, format: str) -> bool:
    """Unless the user chose, only the format whose name promises AWQ is folded."""
    return format == "int4_awq" if fold is None else fold


# Requests and recipes that were stored without a `fold` key left the choice to their method. The
# functions below say what it chose, given the formats of the linear layers that text calibrated.


def formerly_smoothed(method: str, formats: Collection[str]) -> set[str]:
    """AWQ formats were always smoothed, and the other 4-bit formats by `best` and `max`."""
    awq = {name for name in formats if FORMATS[name].weights.awq}
    sequential = {*formats} if method in ("best", "max") else set()
    return awq | sequential - formerly_head_rotated(method, formats)


def formerly_head_rotated(method: str, formats: Collection[str]) -> set[str]:
    """`best` and `max` folded a rotation into the value and output projections of 8-bit formats."""
    eight_bit = {name for name in formats if FORMATS[name].weights.element.bits == 8}
    return eight_bit if method in ("best", "max") else set()


def former_equivalent(method: str, formats: Collection[str]) -> bool | None:
    """The value of `fold` that gives the same weights as the method did, if either value does."""
    if not formerly_folded(method, formats):
        return False
    return True if formerly_smoothed(method, formats) == {*formats} else None


def formerly_folded(method: str, formats: Collection[str]) -> bool:
    return bool(formerly_smoothed(method, formats) or formerly_head_rotated(method, formats))
