"""The operators whose sums have no fixed order on CUDA, so that their last bits vary by run."""

import random

import torch

from tests.standin_gpu import ledger

ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
# These add with atomic instructions, so they vary if an index repeats.
ATOMIC = {"index_add", "index_add_", "scatter_add", "scatter_add_"}
# A scan this short is one block's work, which has a fixed order.
SCAN_TILE = 1024


def run(func, args, kwargs):
    name = func._opname
    if torch.get_deterministic_debug_mode() == 2 and _has_no_fixed_order(func, args):
        ledger.fault(f"{name} does not have a deterministic implementation")
    if name == "histc":  # Only CUDA counts integers.
        return func(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
    result = func(*args, **kwargs)
    if _varies(name, args):
        ledger.hazard(f"{name.replace(ATTENTION, 'attention')} sums in no fixed order")
        _jitter(result[0] if isinstance(result, tuple) else result)
    return result


def _varies(name, args):
    is_requested = torch.are_deterministic_algorithms_enabled()
    if name == f"{ATTENTION}_backward":  # With `warn_only`, attention only warns.
        return not is_requested or torch.is_deterministic_algorithms_warn_only_enabled()
    if name == "convolution_backward":
        return not (is_requested or torch.backends.cudnn.deterministic)
    if name in ATOMIC:
        return not is_requested and args[0].is_floating_point() and _repeats(args[1], args[2])
    if name == "cumsum":  # Only the scan of a whole tensor varies.
        is_whole = SCAN_TILE < args[0].numel() == args[0].shape[args[1]]
        return not is_requested and args[0].is_floating_point() and is_whole
    return _is_weighted_count(name, args)


def _has_no_fixed_order(func, args):
    """Return whether CUDA refuses the operator when deterministic algorithms are requested."""
    name = func._opname
    if name in ("median", "nanmedian"):  # Its indices vary.
        return func._overloadname.startswith("dim")
    is_float_histogram = name == "histc" and args[0].is_floating_point()
    return is_float_histogram or _is_weighted_count(name, args) or name == "nll_loss2d_forward"


def _is_weighted_count(name, args):
    return name == "bincount" and len(args) > 1 and args[1] is not None


def _repeats(axis, index):
    axis = axis if index.ndim > 1 else 0
    return bool(index.ndim and (index.sort(axis).values.diff(dim=axis) == 0).any())


def _jitter(values):
    if values is not None and ledger.machine.jitter:
        chance = torch.Generator().manual_seed(random.SystemRandom().getrandbits(32))
        moved = torch.rand(values.shape, generator=chance) < ledger.machine.jitter
        values.copy_(torch.where(moved, values.nextafter(2 * values), values))
