"""Mark functions that are called thousands of times with the same shapes, such as once per expert.

The estimator counts the cost of the first such call and reuses it for the others.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

recall: ContextVar[Callable[..., Any] | None] = ContextVar("recall", default=None)


def shapes_decide_cost(function: Callable[P, T]) -> Callable[P, T]:
    """Declare that a function's cost depends only on its arguments' shapes.

    The function may modify its arguments, but any tensors that it returns must be newly allocated.
    """

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        estimator = recall.get()
        return estimator(function, *args, **kwargs) if estimator else function(*args, **kwargs)

    return call
