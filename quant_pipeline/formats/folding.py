"""Whether smoothing scales are folded into a model, by default and in older stored requests."""

from collections.abc import Collection

from quant_pipeline.formats import FORMATS


def settled_fold(fold: bool | None, format: str) -> bool:
    """Return the user's choice of `fold`, or the default, which folds only `int4_awq`."""
    return format == "int4_awq" if fold is None else fold


# In requests and recipes that were stored without a `fold` key, the method decided what to fold.
# The functions below reproduce that choice, given the formats of the calibrated linear layers.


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
    """Return the `fold` value that gives the weights that the method gave, or None if none does."""
    if not formerly_folded(method, formats):
        return False
    return True if formerly_smoothed(method, formats) == {*formats} else None


def formerly_folded(method: str, formats: Collection[str]) -> bool:
    return bool(formerly_smoothed(method, formats) or formerly_head_rotated(method, formats))
