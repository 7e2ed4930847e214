"""A file as people really save it gives the same text as a clean one, or says what is wrong."""

import bz2
import csv
import gzip
import io
import json
import lzma
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quant_pipeline.data import decoding
from quant_pipeline.errors import Refusal
from tests.data.helpers import read, stories, write_jsonl

TEXTS = [
    "Café au lait, said “Zoë”; it costs 3,50 €.",
    'A "quoted" word,\nand a second line.',
    "NA",
    "007",
    " Spaces at both ends are text. ",
]
ROWS = [{"id": str(number), "text": text} for number, text in enumerate(TEXTS)]
LINES = ["Café au lait, said “Zoë”.", "    An indented line.", "A third; the last."]


def table(separator=",", header=("id", "text"), **options):
    file = io.StringIO()
    writer = csv.writer(file, delimiter=separator, lineterminator="\n", **options)
    writer.writerows([header, *(row.values() for row in ROWS)])
    return file.getvalue()


JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CLEAN = {
    "a.jsonl": JSONL,
    "a.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "a.csv": table(),
    "a.tsv": table("\t"),
    "a.txt": "\n".join(LINES) + "\n",
}
SAVED_AS = {
    "utf-8": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "separate accents": lambda text: unicodedata.normalize("NFD", text).encode(),
    "blank lines around": lambda text: f"\n \n{text}\n\n".encode(),
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("name", CLEAN)
def test_byte_order_marks_and_line_ends_change_nothing(tmp_path, name, saved_as):
    (path := tmp_path / name.upper()).write_bytes(SAVED_AS[saved_as](CLEAN[name]))
    assert read(path)[0] == (LINES if name == "a.txt" else TEXTS)


@pytest.mark.parametrize(("suffix", "codec"), [("GZ", gzip), ("bz2", bz2), ("xz", lzma)])
def test_the_suffix_names_the_compression(tmp_path, suffix, codec):
    (path := tmp_path / f"a*::[1].jsonl.{suffix}").write_bytes(codec.compress(JSONL.encode()))
    assert read(path)[0] == TEXTS


OTHER_ENCODINGS = {
    "cp1254": "Bu akşam",
    "cp1252": "Café",
    "shift_jis": "こんにちは",
    "iso2022_jp": "こんにちは",
    "utf-16": "Plain",
    "utf-16-le": "Привет",
    "utf-16-be": "こんにちは",
    "utf-32-le": "Plain",
}


@pytest.mark.parametrize("encoding", OTHER_ENCODINGS)
@pytest.mark.parametrize("name", CLEAN)
def test_any_other_encoding_is_refused(tmp_path, name, encoding):
    (path := tmp_path / name).write_bytes(f'"{OTHER_ENCODINGS[encoding]}"\n'.encode(encoding))
    with pytest.raises(Refusal, match=r"not UTF-8.*Save the file as UTF-8"):
        read(path)


def test_a_stray_nul_does_not_make_a_file_utf_16(tmp_path):
    (path := tmp_path / "a.txt").write_text("One\0\nTwo\n")
    assert read(path)[0] == ["One\0", "Two"]


@pytest.mark.parametrize("indent", [None, 1])
def test_an_array_may_hold_all_that_python_writes(tmp_path, indent):
    texts = ['He said \\"NaN, Infinity], NaN}', "Cut \ud83d short"]
    rows = [{"a": float("nan"), "text": text, "b": [10**30, float("-inf")]} for text in texts]
    (path := tmp_path / "a.json").write_text(json.dumps(rows, indent=indent))
    assert read(path)[0] == [texts[0], "Cut \ufffd short"]


def test_a_row_of_an_array_is_placed_by_its_first_line(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps([{"text": "One"}, {"text": ""}], indent=1))
    assert read(path)[1].first_skipped == {"no text": "a.json, line 5"}


LAID_OUT = {
    "semicolons.csv": table(";"),
    "tabs.csv": table("\t"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "case.csv": table(header=("ID", "Text ")),
    "index.csv": table(header=("", "text")),
    "title.csv": "Text, as exported\n\n" + table(),
    "padded-title.csv": "Text;\nExported;2024-01-05\n;\n" + table(";"),
    "hint.csv": "sep=;\n" + table(";"),
    "empty-rows.csv": table() + ",\n\n,,\n",
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "unknown-name.csv": "Reviews of 2024\n\n" + table(header=("id", "review")),
    "survey.csv": table(header=("Which of our shops did you visit?", "text")),
    "excel.txt": table("\t"),
    "json.txt": JSONL,
    "array.jsonl": json.dumps(ROWS),
    "lines.json": JSONL,
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"data": ROWS, "version": 1}),
    "wrapped-later.json": json.dumps({"version": 1, "data": ROWS}),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "joined.jsonl": JSONL.replace("\n", "\n\ufeff"),
    "case.jsonl": JSONL.replace('"text"', '"TEXT"'),
}


@pytest.mark.parametrize("name", LAID_OUT)
def test_layouts_change_nothing(tmp_path, name):
    (path := tmp_path / name).write_text(LAID_OUT[name], encoding="utf-8")
    assert read(path)[0] == TEXTS


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("first", ["1,5;2|3\t4 each", 'Two "short"\nlines', "Many\n" * 40, "Plain"])
@pytest.mark.parametrize("header", [("text", "id"), ("id", "text"), ("id", "text", "")])
def test_spaces_after_separators_change_nothing(tmp_path, header, first, separator):
    def line(text):
        quoted = text if text.isalpha() else '"' + text.replace('"', '""') + '"'
        cells = {"id": "7", "text": quoted, "": ""}
        return f"{separator} ".join(cells[name] for name in header).rstrip(" ")

    (path := tmp_path / "a.csv").write_text(
        "\n".join([f"{separator} ".join(header), "", *map(line, [first, *TEXTS])]), "utf-8"
    )
    assert read(path)[0] == [first, *TEXTS]


def test_a_pair_whose_prompt_is_quoted_loses_the_space_before_its_response(tmp_path):
    (path := tmp_path / "a.csv").write_text('prompt, response\n"Is 1,000 many?", No\n')
    assert read(path)[0] == ["Is 1,000 many?\n\nNo"]


def test_spaces_may_be_left_out_before_quotes(tmp_path):
    (path := tmp_path / "a.csv").write_text('id, text\n1,"One, two"\n2," Three"\n3, Four\n')
    assert read(path)[0] == ["One, two", " Three", "Four"]


def test_commas_in_a_single_column_are_text(tmp_path):
    (path := tmp_path / "a.csv").write_text('text\nOne, two, three\n"Four, five"\n')
    assert read(path)[0] == ["One, two, three", "Four, five"]


MISTAKES = {
    "comma.csv": (b"id,text\n1,Fine\n2,One, two\n", "line 3: the row has 3 fields"),
    "quote.csv": (b'id,text\n1,"Two\nlines"\n2,"Open\n3,More\n', "line 4: a quoted field"),
    "dialogue.tsv": (b'id\ttext\n1\t"Go," she said.\n', "line 2: a quoted field"),
    "twice.csv": (b"text,text\nOne,Two\n", "line 1: two columns"),
    "cases.csv": (b"Text,TEXT\nOne,Two\n", "line 2: the columns 'Text' and 'TEXT'"),
    "headless.csv": (b"1,A sentence that is not a label\n", "line 1: found no row of column names"),
    "broken.jsonl": (b'{"text": "a"}\n\n{"text": oops}\n', "line 3: not valid JSON at 'oops}'"),
    "cut.jsonl": (b'{"text": "a"}\n{"text": "b', "line 2: not valid JSON"),
    "cut.json": (b'\n[{"text": "a"},', "line 2: the file ends inside an array"),
    "comma.json": (b'[\n{"text": "a"}\n{"text": "b"}]', "line 3: not valid JSON"),
    "quote.json": (b'[\n{"text": "a},\n{"text": "b"}]', "line 2: not valid JSON"),
    "unpacked.txt.gz": (b"Some text", "damaged or unfinished"),
    "unpacked.txt.bz2": (b"Some text", "damaged or unfinished"),
    "packed.txt": (gzip.compress(b"Some text", mtime=0), "not UTF-8"),
    "deep.jsonl": (b'{"text": "a"}\n{"a":' + b"[" * 70 + b"]" * 70 + b"}", "line 2: the JSON is"),
    "deeper.json": (b"[" * 100_000, "nested deeper than the limit of 64"),
    "mixed.txt": ("Été à Noël\n".encode() + b"caf\xe9\n", "line 2: this is not UTF-8"),
    "russian.txt": (b"Hello\n" + "Здравствуйте".encode("cp1251"), "line 2: this is not UTF-8"),
    "cut.txt.gz": (gzip.compress(b"Some text\n" * 99)[:-12], "damaged or unfinished"),
    "workbook.csv": (b"PK\x03\x04" + bytes(40), "not UTF-8"),
    "broken.parquet": (b"PAR1 and no more", "not a readable Parquet file"),
    "notes.docx": (b"", "doesn't tell what kind of file"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_refused_with_its_cause_and_line(tmp_path, name):
    content, cause = MISTAKES[name]
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(Refusal) as refused:
        read(path)
    assert name in refused.value.cause
    assert cause in refused.value.cause


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.jsonl", '"a"\n{"text": "'), ("a.json", '[\n"'), ("a.csv", 'text\n"'), ("a.txt", "a\n")],
)
def test_an_endless_row_is_refused(tmp_path, name, start):
    (path := tmp_path / f"{name}.gz").write_bytes(gzip.compress(start.encode() + b"word " * 4**11))
    with pytest.raises(Refusal, match="line 2: the row is longer than the limit of 16,000,000"):
        read(path)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.text('a "\\\n{}[],:é😀\u2028', max_size=400), max_size=8),
    st.integers(1, 300),
    st.sampled_from([None, 1]),
)
def test_json_reads_the_same_wherever_chunks_end(tmp_path_factory, texts, chunk, indent):
    texts = [f"row {number}: {text}" for number, text in enumerate(texts)]
    path = tmp_path_factory.mktemp("json") / "a.json"
    path.write_text(json.dumps([{"n": 1.5e-3, "text": text} for text in texts], indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "CHUNK", chunk)
        assert read(path)[0] == texts


def test_one_bad_byte_does_not_make_utf_8_another_encoding(tmp_path):
    (path := tmp_path / "a.txt").write_bytes("\n".join(["Café", *stories(600)]).encode() + b"\xe9")
    with pytest.raises(Refusal, match="line 601: this is not UTF-8"):
        read(path)


def test_half_an_emoji_does_not_stop_the_run(tmp_path):
    assert read(write_jsonl(tmp_path / "a.jsonl", ["Cut \ud83d"]))[0] == ["Cut \ufffd"]


def test_skipped_rows_are_counted_and_placed(tmp_path):
    rows = ["One", "", {"text": None}, {"id": 3}, "One ", "Two"]
    texts, tally = read(write_jsonl(tmp_path / "a.jsonl", rows))
    assert texts == ["One", "Two"]
    assert (tally.rows_read, tally.skipped) == (6, {"no text": 3, "duplicate": 1})
    assert tally.first_skipped == {"no text": "a.jsonl, line 2", "duplicate": "a.jsonl, line 5"}


def test_a_folder_mixes_kinds_and_leaves_out_what_is_not_data(tmp_path):
    (folder := tmp_path / "texts [copy]" / "deeper").mkdir(parents=True)
    pq.write_table(pa.table({"Content": ["From a Parquet file"]}), folder / "b.parquet")
    write_jsonl(folder.parent / "a.jsonl", ["From JSON Lines"])
    for name in ("README.md", "._a.jsonl", "picture.png"):
        (folder / name).write_text("Not data")
    assert read(folder.parent)[0] == ["From JSON Lines", "From a Parquet file"]


def test_each_file_of_a_collection_is_one_document(tmp_path):
    texts = [f"Title {number}\n\nBody" for number in range(8)]
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.md").write_text(text + "\n")
    assert read(tmp_path)[0] == texts


def test_a_link_is_read_by_its_own_name(tmp_path):
    (tmp_path / "a.jsonl").symlink_to(write_jsonl(tmp_path / "blob", ["Linked"]))
    assert read(tmp_path / "a.jsonl")[0] == ["Linked"]


@pytest.mark.parametrize(
    "cells", [list, lambda values: dict(enumerate(values))], ids=["lists", "pandas"]
)
def test_a_table_saved_by_column_gives_its_rows(tmp_path, cells):
    columns = {name: cells([row[name] for row in ROWS]) for name in ("id", "text")}
    (tmp_path / "a.json").write_text(json.dumps(columns))
    assert read(tmp_path / "a.json")[0] == TEXTS


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.txt", "a.parquet"])
def test_a_git_lfs_pointer_is_named(tmp_path, name):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\n")
    with pytest.raises(Refusal, match="git lfs pull"):
        read(tmp_path / name)


@pytest.mark.parametrize("repeats", [1, decoding.CHUNK])
def test_json_lines_named_json_are_not_mistaken_for_a_wrapper(tmp_path, repeats):
    rows = [{"documents": ["A source. " * repeats], "text": text} for text in TEXTS]
    (path := tmp_path / "a.json").write_text("\n".join(map(json.dumps, rows)))
    assert read(path)[0] == TEXTS


def test_files_of_one_name_in_different_folders_may_have_different_columns(tmp_path):
    texts = {name: f"This is the long text of the {name} column." for name in ("essay", "story")}
    for name, text in texts.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "train.jsonl").write_text(json.dumps({name: text}))
    assert read(tmp_path)[0] == [*texts.values()]
