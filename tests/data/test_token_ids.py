"""Rows that are tokenized already are used as they are, if this model could have made them."""

import csv
import json

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from quant_pipeline.errors import Refusal
from tests.data.helpers import stories, write_jsonl


@pytest.fixture
def rows(tokenizer):
    return [dict(tokenizer(text)) for text in stories(8)]


def write_csv(path, rows, spell):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(map(spell, row.values()) for row in rows)])


WRITERS = {
    "a.jsonl": write_jsonl,
    "a.json": lambda path, rows: path.write_text(json.dumps(rows)),
    "columns.json": lambda path, rows: path.write_text(
        json.dumps(pa.Table.from_pylist(rows).to_pydict())
    ),
    "a.parquet": lambda path, rows: pq.write_table(pa.Table.from_pylist(rows), path),
    "python.csv": lambda path, rows: write_csv(path, rows, str),
    "numpy.csv": lambda path, rows: write_csv(path, rows, np.array),
    "saved": lambda path, rows: datasets.Dataset.from_list(rows).save_to_disk(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_ids_give_the_tokens_that_their_text_gives(build, rows, tmp_path, name):
    WRITERS[name](tmp_path / name, rows)
    outcome, parts = build(tmp_path / name)
    assert outcome.findings == []
    assert parts == build(write_jsonl(tmp_path / "text.jsonl", stories(8)))[1]


def shapes(ids, pad):
    """Ways to hold the same ids."""
    return {
        "masked": {"input_ids": [9, *ids, 9], "attention_mask": [0, *[1] * len(ids), 0]},
        "mask of booleans": {"input_ids": [*ids, 9], "attention_mask": [*[True] * len(ids), False]},
        "padded without a mask": {"input_ids": [pad] * 3 + ids + [pad] * 40},
        "a batch of one": {"input_ids": [ids], "attention_mask": [[1] * len(ids)]},
        "floats": {"Input_IDs": list(map(float, ids))},
        "beside others": {"id": "a1", "text": "", "token_ids": ids, "labels": [-100] * len(ids)},
    }


@pytest.mark.parametrize("shape", shapes([], 0))
def test_short_rows_are_packed_without_their_padding(build, tokenizer, tmp_path, shape):
    texts = stories(200, words=1)
    rows = [shapes(tokenizer(text).input_ids, tokenizer.pad_token_id)[shape] for text in texts]
    _, parts = build(write_jsonl(tmp_path / "a.jsonl", [rows[0], *rows]))
    assert parts == build(write_jsonl(tmp_path / "text.jsonl", texts))[1]


def test_no_start_token_is_added(build, rows, tmp_path):
    bare = [row["input_ids"][1:33] for row in rows]
    _, parts = build(write_jsonl(tmp_path / "a.jsonl", [{"input_ids": ids} for ids in bare]))
    assert parts["calibration"] == bare[:4]


@pytest.mark.parametrize("text", ["text", "review"])
@pytest.mark.parametrize("name", ["a.jsonl", "python.csv"])
def test_text_wins_over_ids_unless_they_are_named(build, tokenizer, rows, tmp_path, name, text):
    others = stories(8, seed=1)
    both = [row | {text: other} for row, other in zip(rows, others, strict=True)]
    WRITERS[name](path := tmp_path / name, both)
    assert build(path)[1]["calibration"][0] == tokenizer(others[0]).input_ids[:32]
    assert build(path, column="input_ids")[1]["calibration"][0] == rows[0]["input_ids"][:32]


def test_column_names_ids_of_any_name(build, rows, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"tokens": row["input_ids"]} for row in rows])
    assert build(path, column="tokens")[1]["calibration"][0] == rows[0]["input_ids"][:32]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input_ids": [5] * 99 + [50_000]}, "the token id 50000 is not in the model's vocabulary"),
        ({"input_ids": [5, 2**40]}, "the token id 1099511627776 is not in"),
        ({"input_ids": [5, -100]}, "-100 in the token ids is not a whole number of 0 or more"),
        ({"input_ids": [5, 1.5]}, "1.5 in the token ids"),
        ({"input_ids": [5, None]}, "None in the token ids"),
        ({"input_ids": [[5, 6], [7, 8]]}, "[5, 6] in the token ids"),
        ({"input_ids": "[5 6 ... 8]"}, "... in the token ids"),
        ({"input_ids": [5, 6], "attention_mask": [1]}, "attention_mask has 1 values for 2"),
    ],
)
def test_ids_that_the_model_cannot_read_are_refused(build, rows, tmp_path, row, cause):
    with pytest.raises(Refusal) as refused:
        build(write_jsonl(tmp_path / "a.jsonl", [rows[0], row, *rows[1:]]))
    assert refused.value.cause.startswith(f"a.jsonl, line 2: {cause}")
