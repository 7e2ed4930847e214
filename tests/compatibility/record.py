"""Record a release for all later ones: `python -m tests.compatibility.record NAME`.

Run it in a checkout of that release. It adds `records/NAME`, which is never edited afterwards:

    home.tar.xz      a home folder, with the random model and the text that it was made from
    printed.json     what each command printed with --json
    interface.json   the Python API, the flags and the Dagster definitions
"""

import json
import random
import shutil
import sqlite3
import sys
import tarfile
from contextlib import closing
from pathlib import Path

from tests.compatibility.home import MODEL, ORIGIN, RECORDS, printed_by, using
from tests.compatibility.interface import describe_interface
from tests.tiny_models import build_tiny_model

WATCH_LIST = f"""\
defaults:
  samples: 8
  length: 32
  device: cpu
models:
  - model: {MODEL}
    formats: [fp8]
    method: gptq
  - model: {MODEL}
    formats: [nvfp4]
    engines: [vllm, trtllm]
    accept_contract: true
    kv_cache: fp8
    bits: 6
"""
# Two releases of each format. The second is the watched recipe, on the model's own text.
RUNS = [
    f"run {MODEL} --format fp8 --method rtn --promote",
    f"run {MODEL} --format fp8",
    f"run {MODEL} --format nvfp4 --calibration text.jsonl --promote",
    f"run {MODEL} --format nvfp4 --output copy",
]
# These follow the packing, so that the archive holds the home as the runs left it.
QUESTIONS = [
    "list",
    "list --history",
    "list --watched",
    f"compare {MODEL}",
    "gc --older-than 0 --keep 0 --dry-run",
    f"rollback {MODEL} --format fp8",
    f"plan {MODEL} --format nvfp4",
    f"data text.jsonl --model {MODEL} --samples 8 --length 32",
    "check copy/nvfp4/modelopt --engine trtllm",
]
# Long ago by any machine's clock, so that `gc` finds nothing in use.
MODIFIED = 1_600_000_000


def write_inputs(folder):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
    build_tiny_model("llama", folder / "model", tie_word_embeddings=True, **sizes)
    letters = random.Random(0)
    rows = [{"text": "".join(letters.choices("etaoin shrdlu", k=200))} for _ in range(64)]
    (folder / "text.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "home").mkdir()
    (folder / "home/watch.yaml").write_text(WATCH_LIST)


def pack(folder, target):
    def anonymous(member):
        if member.name in ("home/cache", "home/store/locks"):
            return None
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=MODIFIED, deep=False)

    for database in folder.rglob("*.db"):
        # Freed pages still hold the heartbeats, which name the machine.
        with closing(sqlite3.connect(database)) as connection:
            connection.execute("VACUUM")
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    with tarfile.open(target, "w:xz") as archive:
        for name in ("model", "text.jsonl", "home"):
            archive.add(folder / name, name, filter=anonymous)


def record(target):
    folder = Path(ORIGIN)
    folder.mkdir()
    target.mkdir(parents=True)
    write_inputs(folder)
    with using(folder):
        printed = {command: printed_by(command) for command in RUNS}
        pack(folder, target / "home.tar.xz")
        printed |= {command: printed_by(command) for command in QUESTIONS}
    for name, value in (("printed", printed), ("interface", describe_interface())):
        (target / f"{name}.json").write_text(json.dumps(value, indent=1) + "\n")
    shutil.rmtree(folder)


if __name__ == "__main__":
    record(RECORDS / sys.argv[1])
