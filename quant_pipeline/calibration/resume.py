"""The hidden states after the last finished layer, so that a crash costs one layer at most."""

import json
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten, treespec_dumps, treespec_loads

from quant_pipeline.calibration.codes import save_whole
from quant_pipeline.checkpoint.files import read_header, read_tensor
from quant_pipeline.models.layer import Batch, HiddenStates
from quant_pipeline.models.memory import keep

FILE = "resume.safetensors"


def save(folder: Path, finished: int, paths: list[HiddenStates]) -> None:
    # By sequence, since a retry after running out of memory uses smaller batches.
    tensors: dict[str, Tensor] = {}
    shapes = {}
    for kind, states in enumerate(paths):
        flat = [tree_flatten(batch.carried) for batch in states]
        columns = {f"{kind}": [batch.hidden for batch in states]} | {
            f"{kind}/carried {place}": [leaves[place] for leaves, _ in flat]
            for place, leaf in enumerate(flat[0][0])
            if leaf is not None
        }
        for name, batches in columns.items():
            rows = enumerate(row for batch in batches for row in batch)
            tensors |= {
                f"{name}/{number}": row.to("cpu", copy=name != f"{kind}") for number, row in rows
            }
        shapes[str(kind)] = treespec_dumps(flat[0][1])
    save_whole(folder / FILE, tensors | {"finished": torch.tensor(finished)}, shapes)


def load(folder: Path, fresh: list[HiddenStates]) -> tuple[int, list[HiddenStates]]:
    """The next layer to calibrate and its inputs, which are `fresh` if nothing was saved."""
    if not (folder / FILE).exists():
        return 0, fresh
    saved = read_header(folder / FILE)
    with safe_open(folder / FILE, "pt") as file:
        shapes = json.loads(file.metadata()["facts"])

    def rows(name: str, first: int, batch: Batch) -> Tensor | None:
        names = [f"{name}/{number}" for number in range(first, first + len(batch.hidden))]
        is_saved = names[0] in saved
        return keep(torch.stack([read_tensor(saved[one]) for one in names])) if is_saved else None

    def restored(kind: int, first: int, batch: Batch) -> Batch:
        # Files of older releases hold neither the last path nor anything carried.
        if (hidden := rows(f"{kind}", first, batch)) is None or str(kind) not in shapes:
            return batch if hidden is None else replace(batch, hidden=hidden)
        shape = treespec_loads(shapes[str(kind)])
        leaves = [rows(f"{kind}/carried {i}", first, batch) for i in range(shape.num_leaves)]
        return replace(batch, hidden=hidden, carried=tree_unflatten(leaves, shape))

    paths = []
    for kind, states in enumerate(fresh):
        firsts = accumulate((len(batch.hidden) for batch in states), initial=0)
        paths.append(HiddenStates([*map(partial(restored, kind), firsts, states)]))
    return int(read_tensor(saved["finished"])), paths


def forget(folder: Path) -> None:
    (folder / FILE).unlink(missing_ok=True)
