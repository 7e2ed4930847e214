"""Taking a layer's linears in chunks, since all of its experts' Hessians may not fit at once."""

from collections.abc import Iterable
from dataclasses import dataclass

from quant_pipeline.calibration.folding.tracing import Wiring
from quant_pipeline.models.inventory import Linear
from quant_pipeline.runtime.layer import Layer
from quant_pipeline.runtime.memory import room
from quant_pipeline.runtime.ranks import ranks

# Of the largest matrix and its Hessian, in float32: what the solver holds before it splits rows.
WHOLE_COPIES = 4
# Each chunk costs a pass over the text, so beyond this many it is better to run out of memory.
MOST_CHUNKS = 16


@dataclass
class Chunk:
    linears: set[str]
    # The first linear of each input that needs a Hessian.
    leaders: list[str]
    nbytes: int = 0


def solver_bytes(linears: Iterable[Linear]) -> int:
    return 4 * WHOLE_COPIES * max((one.rows + one.columns) * one.columns for one in linears)


def hessian_chunks(layer: Layer, wiring: Wiring, linears: set[str], copies: int = 0) -> list[Chunk]:
    """At least one. Every rank has the same, as they sum each Hessian together.

    So many float32 `copies` of each matrix are held beside its Hessian.
    """
    known = {linear.name: linear for linear in layer.linears}
    sizes = {
        group: 4 * leader.columns * (leader.columns + copies * leader.rows)
        for group in wiring.inputs
        for leader in [known[group[0]]]
        if linears & {*group}
    }
    most = min(ranks().gather(room(layer.device))) - solver_bytes(layer.linears)
    most = max(most, sum(sizes.values()) // MOST_CHUNKS)
    chunks = [Chunk(set(), [])]
    for group, size in sizes.items():
        if chunks[-1].leaders and chunks[-1].nbytes + size > most:
            chunks.append(Chunk(set(), []))
        chunks[-1].linears |= linears & {*group}
        chunks[-1].leaders.append(group[0])
        chunks[-1].nbytes += size
    return chunks
