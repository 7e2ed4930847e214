"""The hidden states after the last finished layer, so that a crash costs one layer at most."""

from dataclasses import replace
from pathlib import Path

import torch

from quant_pipeline.calibration.codes import save_whole
from quant_pipeline.checkpoint.files import read_header, read_tensor
from quant_pipeline.models.layer import HiddenStates
from quant_pipeline.models.memory import keep

FILE = "resume.safetensors"


def save(folder: Path, finished: int, paths: list[HiddenStates]) -> None:
    # By sequence, since a retry after running out of memory uses smaller batches.
    tensors = {
        f"{kind}/{number}": sequence.cpu()
        for kind, states in enumerate(paths)
        for number, sequence in enumerate(row for batch in states for row in batch.hidden)
    }
    save_whole(folder / FILE, tensors | {"finished": torch.tensor(finished)}, {})


def load(folder: Path, fresh: list[HiddenStates]) -> tuple[int, list[HiddenStates]]:
    """The next layer to calibrate and its inputs, which are `fresh` if nothing was saved."""
    if not (folder / FILE).exists():
        return 0, fresh
    saved = read_header(folder / FILE)
    paths = []
    for kind, states in enumerate(fresh):
        rows = (read_tensor(saved[f"{kind}/{number}"]) for number in range(len(saved)))
        paths.append(
            HiddenStates(
                [
                    replace(batch, hidden=keep(torch.stack([next(rows) for _ in batch.hidden])))
                    for batch in states
                ]
            )
        )
    return int(read_tensor(saved["finished"])), paths


def forget(folder: Path) -> None:
    (folder / FILE).unlink(missing_ok=True)
