"""Set the current device, which is GPU 0 in every new process and thread.

Triton launches its kernels on the current device, wherever their tensors are. Pinned memory, CUDA
streams and NCCL use it too, and would open a context on a GPU that another step has leased.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def make_current(device: "str | torch.device") -> None:
    """Make a GPU this thread's current device. Any other device is ignored."""
    if str(device).startswith("cuda:"):
        import torch

        torch.cuda.set_device(device)
