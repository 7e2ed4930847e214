"""A large file costs little more memory than a small one. `pytest -s` prints the figures."""

import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.helpers import stories
from tests.pairs import FULL_MATRIX

MEGABYTES = 1000 if FULL_MATRIX else 400
# Takes 128 samples from each file in turn, and prints the peak so far in megabytes.
MEASURE = """
import re, sys, tempfile
from pathlib import Path
from quant_pipeline.data.dataset import build_dataset, dataset_identity
from quant_pipeline.schema.request import Options

model = Path(sys.argv[1])
for line in sys.stdin:
    request = Options(calibration=[line.strip()], samples=128, length=512)
    with tempfile.TemporaryDirectory() as out:
        dataset_identity(request, model)
        assert build_dataset(request, model, Path(out), "cpu").passed
    peak = re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]
    print(int(peak) // 1000, flush=True)
"""
# A file's name: its first line, how it spells a row, and its last line.
TEXT_FILES = {
    "rows.jsonl": ("", lambda text: json.dumps({"text": text}) + "\n", ""),
    "one-line.json": ("[", lambda text: f'{{"text": "{text}"}},', '{"text": "End"}]'),
    "rows.csv": ("id,text\n", lambda text: f'1,"{text}"\n', ""),
    "lines.txt": ("", lambda text: text + "\n", ""),
    "books.jsonl": ("", lambda text: f'{{"text": "{text}"}}\n', ""),
}


def write(path, size):
    openings = stories(200, words=80)
    count = len(openings) if path.stem == "books" else size // 5000
    filler = " and so on" * ((size // count - len(openings[0])) // 10)
    texts = (f"{number} {openings[number % 200]}{filler}" for number in range(count))
    if path.suffix == ".parquet":
        table = pa.table({"text": pa.array(texts, pa.large_string(), size=count)})
        pq.write_table(table, path, compression="none", row_group_size=count)
        return
    first, spell, last = TEXT_FILES[path.name]
    with path.open("w") as file:
        file.write(first)
        file.writelines(map(spell, texts))
        file.write(last)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_128_samples_from_a_large_file(model, tmp_path):
    command = [sys.executable, "-c", MEASURE, model]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:

        def peak(name, size):
            write(path := tmp_path / name, size)
            print(path, file=run.stdin, flush=True)
            megabytes = int(run.stdout.readline())
            path.unlink()
            return megabytes

        small = peak("rows.jsonl", 10**6)
        names = [*TEXT_FILES, "one-group.parquet"]
        extra = {name: peak(name, MEGABYTES * 10**6) - small for name in names}
    print(f"Megabytes above the {small} that 1 MB takes: {extra}")
    assert max(extra.values()) < MEGABYTES / 2
