"""AWQ's GEMM layout. It differs from GPTQ's in packing codes along the outputs."""

from quant_pipeline.formats.scheme import Scheme
from quant_pipeline.inspector.layouts.declaration import Expected
from quant_pipeline.inspector.layouts.gptq import codes_per_word, group_tensors

CACHE_SCALES: tuple[str, ...] = ()
GLOBAL_SCALE = INPUT_GLOBAL_SCALE = ""


def dimensions(scheme: Scheme, stored: tuple[int, int]) -> tuple[int, int]:
    return stored[1] * codes_per_word(scheme), stored[0]


def tensors(scheme: Scheme, rows: int, columns: int) -> dict[str, Expected]:
    """Return every tensor that a linear layer may have, with its codes first."""
    codes = Expected(("I32",), ((columns, rows // codes_per_word(scheme)),))
    return {"qweight": codes, **group_tensors(scheme, rows, columns)}
