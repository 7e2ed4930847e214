"""Mark work that is repeated thousands of times with the same shapes, such as once per expert.

The estimator counts the cost of one repetition and reuses it for the others.
"""

from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# The estimator's `Recall`, while it is counting.
recall: ContextVar[Any] = ContextVar("recall", default=None)


def similar_rounds(
    rounds: Iterable[T], kind: Callable[[T], Hashable], *tables: dict[str, Any]
) -> Iterable[T]:
    """Declare that a loop's rounds of one `kind` differ at most in their number of rows.

    They must come largest first. `tables` are what the loop fills in for each round's `experts`,
    under the names of their linear layers.
    """
    estimator = recall.get()
    return estimator.sample(rounds, kind, tables) if estimator else rounds


def shapes_decide_cost(function: Callable[P, T]) -> Callable[P, T]:
    """Declare that a function's cost depends only on its arguments' shapes.

    The function may modify its arguments, but any tensors that it returns must be newly allocated.
    """

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        estimator = recall.get()
        return estimator(function, *args, **kwargs) if estimator else function(*args, **kwargs)

    return call
