"""Chooses a few cases of a test matrix. With FULL_MATRIX=1, the tests run every case instead."""

import os
from itertools import cycle, islice, product

FULL_MATRIX = os.environ.get("FULL_MATRIX") == "1"


def pairs(*axes):
    """The fewest combinations in which every value of every axis occurs."""
    if FULL_MATRIX:
        return list(product(*axes))
    return list(islice(zip(*map(cycle, axes), strict=False), max(map(len, axes))))


def in_full_matrix(*cases):
    """Cases whose architecture, format and engine are each covered by other cases."""
    return cases if FULL_MATRIX else ()
