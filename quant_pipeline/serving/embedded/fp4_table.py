"""Has compressed-tensors look its own FP4 roundings up, on a CPU.

There it rounds with a masked assignment for each point of the grid, which takes three times as
long as the rest of a forward pass. The table is filled by that very function.
"""

import torch
from compressed_tensors.quantization.quant_args import FP4_E2M1_DATA
from torch import Tensor

# Smaller tensors take longer to index than to round.
WORTH_LOOKING_UP = 1 << 8


def look_up_fp4_roundings() -> None:
    cast = FP4_E2M1_DATA.cast_to_fp4
    table = cast(torch.arange(1 << 16).to(torch.uint16).view(torch.bfloat16).float())

    def looked_up(x: Tensor) -> Tensor:
        if not x.is_cpu or x.numel() < WORTH_LOOKING_UP:
            return cast(x)
        # The top half of each float32, made odd if the rest isn't zero. That stays on the same
        # side of every midpoint of so coarse a grid.
        bits = x.float().contiguous().view(torch.int32).flatten()
        index = (bits & 0xFFFF).add_(0xFFFF).bitwise_or_(bits).bitwise_right_shift_(16)
        return table.index_select(0, index.bitwise_and_(0xFFFF)).view(x.shape).to(x.dtype)

    FP4_E2M1_DATA.cast_to_fp4 = staticmethod(looked_up)
