"""The estimator's disk traffic and disk use are those of a real run."""

import io
import json
import random
import shutil
import threading
from collections import Counter, OrderedDict
from pathlib import Path

import pytest

from quant_pipeline.export import shards
from quant_pipeline.fs import digests
from quant_pipeline.fs.files import list_files
from quant_pipeline.preflight.estimates import estimate
from quant_pipeline.preflight.needs import Needs, this_machine
from quant_pipeline.store.artifacts import Store
from quant_pipeline.store.chain import Chain
from quant_pipeline.store.releases import current
from tests.assets.helpers import invoke
from tests.tiny_models import build_tiny_model

PAGE, LAYERS = 4096, 24


class Disk:
    """Counts what would reach a disk, behind a page cache that holds only `capacity` bytes."""

    def __init__(self, capacity):
        self.pages, self.limit = OrderedDict(), capacity // PAGE
        self.bytes, self.lock = Counter(), threading.Lock()

    def touch(self, kind, inode, start, size):
        with self.lock:
            for page in ((inode, n) for n in range(start // PAGE, -(-(start + size) // PAGE))):
                self.bytes[kind] += PAGE * (page not in self.pages)
                self.pages[page] = None
                self.pages.move_to_end(page)
            while len(self.pages) > self.limit:
                self.pages.popitem(last=False)


def metered(disk, root):
    """Return a `Path.open` that reports each use of the binary files below `root`."""
    real_open = Path.open

    class File(io.FileIO):
        def count(self, kind, size):
            disk.touch(kind, self.inode, self.tell() - size, size)
            return size

        def readinto(self, buffer):
            return self.count("read", super().readinto(buffer))

        def read(self, size=-1):
            self.count("read", len(data := super().read(size)))
            return data

        def write(self, data):
            return self.count("written", super().write(data))

    def open(path, mode="r", *args, **kwargs):
        is_weights = path.suffix in (".safetensors", ".partial", ".unnamed") and "b" in mode
        if not (is_weights and path.is_relative_to(root) and "cache" not in path.parts):
            return real_open(path, mode, *args, **kwargs)
        file = File(path, mode)
        file.inode = path.stat().st_ino
        return file

    return open


def copy_through_path(source, target):
    with Path(source).open("rb") as old, Path(target).open("wb") as new:
        shutil.copyfileobj(old, new)


@pytest.mark.slow
def test_a_run_uses_the_disk_as_estimated(tmp_path, monkeypatch):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": LAYERS}
    model = build_tiny_model("llama", tmp_path / "model", **sizes)
    letters, text = random.Random(0), tmp_path / "text.jsonl"
    rows = ({"text": "".join(letters.choices("etaoin shrdlu", k=100))} for _ in range(16))
    text.write_text("".join(json.dumps(row) + "\n" for row in rows))
    source_bytes = (model / "model.safetensors").stat().st_size
    disk = Disk(3 * source_bytes // LAYERS)
    # As in a large model, every layer's codes have a shard of their own and a cached digest.
    monkeypatch.setattr(shards, "SHARD_BYTES", 1 << 17)
    monkeypatch.setattr(digests, "ALWAYS_HASHED_BYTES", 1 << 16)
    monkeypatch.setenv("QUANT_PIPELINE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(Path, "open", metered(disk, tmp_path))
    monkeypatch.setattr(shutil, "copyfile", copy_through_path)
    options = "--format nvfp4 --method rtn --engine vllm --samples 2 --length 16"
    places = ("--calibration", text, "--output", tmp_path / "output", "--device", "cpu")
    done = invoke("run", model, *options.split(), *places, "--json")
    assert done.exit_code == 0, done.output
    real = disk.bytes.copy()

    store = Store()
    release = current(store, str(model), "nvfp4")
    chain = Chain.from_json(
        {"request": release.request, "content": release.content, "keys": release.artifacts}
    )
    facts = chain.facts(store)
    costs = Needs(facts["recipe"], model, this_machine("cpu")).projection(chain.request).costs
    estimated = {
        "read": sum(cost.read_bytes for cost in costs.values()),
        "written": sum(cost.written_bytes for cost in costs.values()),
    }
    # One more pass over the codes or the export would add 8% to the reads.
    assert real["read"] == pytest.approx(estimated["read"], rel=0.05)
    assert real["written"] == pytest.approx(estimated["written"], rel=0.1)
    names = [name for name in list_files(store.root) if name.endswith(".safetensors")]
    used = sum({(s := (store.root / name).stat()).st_ino: s.st_size for name in names}.values())
    assert used == pytest.approx(estimate(chain.request, facts["recipe"]).disk_bytes, rel=0.05)
    assert used < 2.1 * facts["export"]["bytes"]
