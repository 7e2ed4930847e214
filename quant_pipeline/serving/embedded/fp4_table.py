"""Speed up compressed-tensors' FP4 rounding on a CPU with a lookup table.

Its `cast_to_fp4` does one masked assignment for each grid point, which takes three times as long as
the rest of a forward pass. That same function fills the table, so results are identical.
"""

import torch
from compressed_tensors.quantization.quant_args import FP4_E2M1_DATA
from torch import Tensor

# For tensors with fewer elements, the lookup is slower than the original function.
MIN_LOOKUP_ELEMENTS = 1 << 8


def look_up_fp4_roundings() -> None:
    cast = FP4_E2M1_DATA.cast_to_fp4
    table = cast(torch.arange(1 << 16).to(torch.uint16).view(torch.bfloat16).float())

    def looked_up(x: Tensor) -> Tensor:
        if not x.is_cpu or x.numel() < MIN_LOOKUP_ELEMENTS:
            return cast(x)
        # Index by the top 16 bits of each float32, with the lowest of them set if any dropped bit
        # is set (round to odd). That keeps each value on the same side of every midpoint of the FP4
        # grid.
        bits = x.float().contiguous().view(torch.int32).flatten()
        index = (bits & 0xFFFF).add_(0xFFFF).bitwise_or_(bits).bitwise_right_shift_(16)
        return table.index_select(0, index.bitwise_and_(0xFFFF)).view(x.shape).to(x.dtype)

    FP4_E2M1_DATA.cast_to_fp4 = staticmethod(looked_up)
