"""Check that the stored scales are finite and positive, and collect the per-tensor ones."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from quant_pipeline.checkpoint.files import TensorInfo
from quant_pipeline.checkpoint.names import experts_name
from quant_pipeline.inspector.files.tensors import is_well_formed
from quant_pipeline.inspector.layouts.declaration import WEIGHT_SCALES
from quant_pipeline.inspector.stored import StoredCheckpoint
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding

RULE = rules.SCALES_FINITE
# Reading a remote checkpoint takes one request for each scale, so they are made in parallel.
PARALLEL_READS = 32

_NUMPY_TYPES = {
    "BF16": ml_dtypes.bfloat16,
    "F16": np.float16,
    "F32": np.float32,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "U8": ml_dtypes.float8_e8m0fnu,
}


def read_bytes(info: TensorInfo) -> bytes:
    file: Any = info.file
    if not isinstance(file, Path):
        # A plain `open` would read megabytes ahead to get a four-byte scale.
        return file.fs.cat_file(file.path, start=info.start, end=info.end)
    with file.open("rb") as stream:
        stream.seek(info.start)
        return stream.read(info.end - info.start)


def read_scale(info: TensorInfo) -> np.ndarray:
    """Read a scale as float32. A uint8 scale is interpreted as E8M0, in which 255 is NaN."""
    return np.frombuffer(read_bytes(info), _NUMPY_TYPES[info.dtype]).astype(np.float32)


class Scales:
    """Reads every scale once, keeping the findings and the values of the per-tensor scales."""

    def __init__(self, checkpoint: StoredCheckpoint) -> None:
        self.scalars: dict[str, float] = {}
        self.findings: list[Finding] = []
        names = [name for name in checkpoint.headers if _is_scale(checkpoint, name)]
        indices = [name for name in checkpoint.headers if name.endswith("g_idx")]
        with ThreadPoolExecutor(PARALLEL_READS) as pool:
            self.findings += filter(None, pool.map(partial(_misplaced, checkpoint), indices))
            for findings in pool.map(partial(self._inspect, checkpoint), names):
                self.findings += findings
        self.findings += self._fallbacks()

    def _inspect(self, checkpoint: StoredCheckpoint, name: str) -> list[Finding]:
        module, _, leaf = name.rpartition(".")
        values = read_scale(checkpoint.headers[name])
        if values.size == 1:
            self.scalars[name] = float(values[0])
        is_weight_scale = leaf in WEIGHT_SCALES
        # The int4 range is asymmetric (-8 to 7), and AutoRound mirrors it with a negative scale.
        signed = is_weight_scale and checkpoint.known[module][1].weights.is_integer
        count: int | np.intp
        if count := np.count_nonzero(~np.isfinite(values)):
            fault = "NaN or infinite"
        elif not signed and (count := np.count_nonzero(values < 0)):
            fault = "negative"
        elif count := np.count_nonzero(values == 0):
            fault = "zero"
            if is_weight_scale:
                count, fault = (
                    _lost_blocks(checkpoint, module),
                    "zero in blocks whose codes are nonzero",
                )
        if not count:
            return []
        rule = rules.EXPERT_COVERAGE if experts_name(name) and "input" in leaf else RULE
        amount = "This scale is" if values.size == 1 else f"{count} of {values.size} scales are"
        return [rule.error(name, f"{amount} {fault}.")]

    def _fallbacks(self) -> Iterator[Finding]:
        """Warn of an expert's input scale of exactly 1, if the other experts' are far from 1."""
        siblings: dict[tuple[str, ...], dict[str, float]] = defaultdict(dict)
        for name, value in self.scalars.items():
            if (experts := experts_name(name)) and ".input_" in name:
                siblings[experts, *name.split(".")[-2:]][name] = value
        for scales in siblings.values():
            calibrated = [value for value in scales.values() if value != 1]
            if calibrated and not 1 / 8 < np.median(calibrated) < 8:
                for name in (name for name, value in scales.items() if value == 1):
                    yield rules.EXPERT_COVERAGE.warning(
                        name,
                        "This input scale is exactly 1, far from the other experts' scales, so it "
                        "was probably never calibrated.",
                    )


def _misplaced(checkpoint: StoredCheckpoint, name: str) -> Finding | None:
    """Report a `g_idx` that gives columns other scales than those that kernels would use."""
    module, _, leaf = name.rpartition(".")
    is_known = module in checkpoint.known and leaf in checkpoint.expected(module)
    if not (is_known and is_well_formed(checkpoint, module)):
        return None
    info, weights = checkpoint.headers[name], checkpoint.known[module][1].weights
    groups = np.frombuffer(read_bytes(info), "<i4" if info.dtype == "I32" else "<i8")
    in_order = np.arange(len(groups)) // (weights.block[1] or len(groups))
    if not np.array_equal(np.sort(groups), in_order):
        message = "This tensor doesn't divide the columns into groups of the declared size."
    elif not weights.act_order and not np.array_equal(groups, in_order):
        message = "The groups are in act order, which the config denies, so servers ignore that."
    else:
        return None
    return rules.TENSORS_MATCH_SCHEME.error(name, message)


def _is_scale(checkpoint: StoredCheckpoint, name: str) -> bool:
    module, _, leaf = name.rpartition(".")
    if checkpoint.headers[name].dtype not in _NUMPY_TYPES:
        return False
    return leaf in ("k_scale", "v_scale") or ("scale" in leaf and module in checkpoint.known)


def _lost_blocks(checkpoint: StoredCheckpoint, module: str) -> int:
    """Count the blocks that have a zero scale but nonzero codes.

    This imports torch and reads the codes, so it is called only after a zero scale is found.
    """
    from quant_pipeline.inspector.numbers.reader import count_lost_blocks

    return count_lost_blocks(checkpoint, module) if is_well_formed(checkpoint, module) else 0
