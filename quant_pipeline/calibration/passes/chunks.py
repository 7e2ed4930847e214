"""Split the linear layers outside the routed experts into chunks whose Hessians fit in memory."""

from collections.abc import Iterable
from dataclasses import dataclass

from quant_pipeline.calibration.folding.tracing import Wiring
from quant_pipeline.models.inventory import Linear
from quant_pipeline.runtime.layer import Layer
from quant_pipeline.runtime.memory import room
from quant_pipeline.runtime.ranks import ranks

# The solver holds this many float32 copies of the largest matrix and its Hessian before it splits
# the matrix by rows.
WHOLE_COPIES = 4
# Each chunk costs a pass over the calibration data. Beyond this many, running out of memory is
# preferred to running so slowly.
MAX_CHUNKS = 16


@dataclass
class Chunk:
    linears: set[str]
    # The leader of each input group that needs a Hessian.
    leaders: list[str]
    nbytes: int = 0


def solver_bytes(linears: Iterable[Linear]) -> int:
    return (
        4
        * WHOLE_COPIES
        * max((linear.rows + linear.columns) * linear.columns for linear in linears)
    )


def hessian_chunks(layer: Layer, wiring: Wiring, linears: set[str]) -> list[Chunk]:
    """Split `linears` into one or more chunks whose Hessians fit in device memory.

    Every rank gets the same chunks, because the ranks sum each Hessian together.
    """
    known = {linear.name: linear for linear in layer.linears}
    sizes = {
        group: 4 * known[group[0]].columns ** 2 for group in wiring.inputs if linears & {*group}
    }
    budget = min(ranks().gather(room(layer.device))) - solver_bytes(layer.linears)
    budget = max(budget, sum(sizes.values()) // MAX_CHUNKS)
    chunks = [Chunk(set(), [])]
    for group, size in sizes.items():
        if chunks[-1].leaders and chunks[-1].nbytes + size > budget:
            chunks.append(Chunk(set(), []))
        chunks[-1].linears |= linears & {*group}
        chunks[-1].leaders.append(group[0])
        chunks[-1].nbytes += size
    return chunks
