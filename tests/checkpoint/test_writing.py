import errno
import hashlib
import os
from functools import partial

import pytest
import torch
from safetensors.torch import save

from quant_pipeline.checkpoint.writing import DTYPE_NAMES, write_tensors
from quant_pipeline.errors import Unavailable
from quant_pipeline.fs import digests
from quant_pipeline.fs.background import Background
from quant_pipeline.fs.faults import explain_storage_faults


def test_the_bytes_are_those_that_safetensors_writes(tmp_path):
    raw = torch.randint(2, (4, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    tensors = {f"{n}.{dtype}": raw.view(dtype) for dtype in DTYPE_NAMES for n in ("z", 'é"')}
    matrix = torch.arange(6.0).view(2, 3)
    tensors |= {"scalar": matrix[1, 1], "column": matrix[:1, 2], "T": matrix.T, "none": matrix[:0]}
    write_tensors(tmp_path / "file", tensors, {"format": "pt"})
    copies = {name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    assert (tmp_path / "file").read_bytes() == save(copies, {"format": "pt"})


def test_a_written_file_is_hashed_again_only_if_it_changes(tmp_path, monkeypatch):
    file, renamed = tmp_path / "file", tmp_path / "renamed"
    write_tensors(file, {"weight": torch.ones(1 << 18)}, {})
    with digests.keeping_digest(file, renamed):
        file.rename(renamed)
    monkeypatch.setattr(digests, "_hash", lambda _: "hashed again")
    assert digests.file_digest(renamed) == hashlib.sha256(renamed.read_bytes()).hexdigest()
    with renamed.open("ab") as stream:
        stream.write(b" ")
    with digests.keeping_digest(renamed):
        renamed.chmod(0o444)
    assert digests.file_digest(renamed) == "hashed again"


@pytest.mark.parametrize("count", [1, 3])
def test_a_disk_that_fills_in_the_background_stops_the_work(tmp_path, monkeypatch, count):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    submitted = []
    with (
        pytest.raises(Unavailable, match="disk filled up"),
        explain_storage_faults(tmp_path),
        Background() as writer,
    ):
        for name in map(str, range(count)):
            writer.submit(partial(write_tensors, tmp_path / name, {"x": torch.ones(1)}, {}))
            submitted.append(name)
    assert submitted == ["0"] and not [*tmp_path.iterdir()]


def test_a_finished_layer_is_still_written_if_the_next_one_fails(tmp_path):
    with pytest.raises(KeyboardInterrupt), Background() as writer:
        writer.submit(partial(write_tensors, tmp_path / "layer", {"x": torch.ones(1)}, {}))
        raise KeyboardInterrupt
    assert (tmp_path / "layer").exists()
