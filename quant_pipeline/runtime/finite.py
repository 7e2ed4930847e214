"""Refuse the first NaN or infinity, while it can still be traced to a tensor or layer."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from quant_pipeline.errors import Refusal


def refuse_unusable_weights(weights: Mapping[str, Tensor]) -> None:
    # A scalar may be a clipping bound that is infinite on purpose.
    ends = {name: weight.aminmax() for name, weight in weights.items() if weight.numel() > 1}
    if not ends or torch.stack([end for pair in ends.values() for end in pair]).isfinite().all():
        return
    name = next(name for name, pair in ends.items() if not torch.stack(pair).isfinite().all())
    count = int(weights[name].isfinite().logical_not().sum())
    raise Refusal(
        f"{count:,} of the values in the source's {name} are NaN or infinite.",
        "Download the model again, or take a checkpoint from before training diverged.",
    )


def is_finite(tensor: Tensor) -> bool:
    return bool(torch.stack(tensor.aminmax()).isfinite().all())


def refuse_overflow(layer: str, tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if not tensor.isfinite().all():
            use_bfloat16 = "Save the model as bfloat16, which has the range, and give that."
            raise Refusal(
                f"{layer} overflows {str(tensor.dtype).removeprefix('torch.')}, though its "
                "weights are finite.",
                use_bfloat16
                if tensor.dtype == torch.float16
                else "Look for huge values in its weights.",
            )
