"""Marks functions that are called thousands of times with the same shapes, as for each expert.

The estimator counts such a call once, and recalls it after that.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

recall: ContextVar[Callable[..., Any] | None] = ContextVar("recall", default=None)


def shapes_decide_cost(function: Callable[P, T]) -> Callable[P, T]:
    """It may write to its arguments, but any tensors that it returns must be new."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        estimator = recall.get()
        return estimator(function, *args, **kwargs) if estimator else function(*args, **kwargs)

    return call
