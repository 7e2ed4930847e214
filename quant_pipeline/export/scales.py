"""Cast block scales to their stored dtypes. Calibration chose them so that the cast is exact."""

import torch
from compressed_tensors.compressors.mx_utils import compress_mx_scale
from torch import Tensor

from quant_pipeline.formats.scheme import FP8_BLOCKS, FP8_ROWS
from quant_pipeline.formats.weights import QuantizedWeight


def stored_block_scales(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """Return the block scales as both layouts store them. `dtype` is the checkpoint's dtype."""
    scales = weight.scale_values()
    assert scales is not None
    if weight.format.weights.scale_type == "e8m0":
        stored = compress_mx_scale(scales, torch.uint8)
        restored = torch.exp2(stored.float() - 127)
    else:
        half = torch.float16 if dtype == torch.float16 else torch.bfloat16
        stored = scales.to(
            torch.float8_e4m3fn if weight.format.weights.scale_type == "e4m3" else half
        )
        restored = stored.float()
    if not torch.equal(restored, scales):
        if weight.format.weights in (FP8_ROWS, FP8_BLOCKS):  # Reused from a pre-quantized source.
            return scales
        raise ValueError(f"Storing these {weight.format.name} scales would round them.")
    return stored
