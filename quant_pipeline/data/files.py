"""The supported types of data file, and a reader for each."""

from collections.abc import Callable, Iterator

from quant_pipeline.data.chats import unpack
from quant_pipeline.data.columns import KNOWN_COLUMNS
from quant_pipeline.data.decoding import read_chunks, read_lines
from quant_pipeline.data.json_files import read_json
from quant_pipeline.data.rows import Row, normalize_name
from quant_pipeline.data.tables import read_table
from quant_pipeline.errors import Refusal
from quant_pipeline.fs.files import Location
from quant_pipeline.fs.lfs import refuse_lfs_pointer

COMPRESSED = (".gz", ".bz2", ".xz")
# A folder with this many text files is a collection of documents, not shards of one corpus.
MANY_FILES = 8
MAX_DOCUMENT_FILE_BYTES = 1_000_000


def read_text(path: Location, column: str | None) -> Iterator[Row]:
    """Yield each line as a row, unless the first line shows that the file is TSV or JSON Lines."""
    first = next(read_lines(path), "")
    # Excel saves a table as "Unicode Text" with tabs, under the name .txt.
    if "\t" in first and KNOWN_COLUMNS.intersection(map(normalize_name, first.split("\t"))):
        yield from read_table(path, column)
    elif first.startswith('{"') and isinstance(unpack(first), dict):
        yield from read_json(path, column)
    else:
        for number, line in enumerate(read_lines(path), 1):
            yield Row(path.name, f"line {number}", line.rstrip())


def read_parquet(path: Location, column: str | None) -> Iterator[Row]:
    # pyarrow reads page by page, whereas `datasets` loads a row group, which may be the whole file.
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with path.open("rb") as file:
            refuse_lfs_pointer(path.name, file.read(64))
            table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            batches = table.iter_batches(batch_size=8, use_threads=False)
            records = (record for batch in batches for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                yield Row(path.name, f"row {number}", record)
    except pa.ArrowException as error:
        cause = f"{path.name} is not a readable Parquet file: {error}"
        raise Refusal(cause, "Export or copy it again.") from error


READERS: dict[str, Callable[[Location, str | None], Iterator[Row]]] = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_table,
    ".tsv": read_table,
    ".parquet": read_parquet,
    ".txt": read_text,
    ".text": read_text,
    ".md": read_text,
    ".raw": read_text,
}


def kind_of(name: str) -> str | None:
    """Return the key of `READERS` for a file's name, such as `.csv` for `Notes.CSV.gz`."""
    name = name.lower()
    for suffix in COMPRESSED:
        name = name.removesuffix(suffix)
    return next((suffix for suffix in READERS if name.endswith(suffix)), None)


def read_files(paths: list[Location], column: str | None) -> Iterator[Row]:
    readers = [READERS[kind_of(path.name) or ""] for path in paths]
    collection = readers.count(read_text) >= MANY_FILES
    for path, reader in zip(paths, readers, strict=True):
        if collection and reader is read_text and _is_small(path):
            yield Row(path.name, "line 1", "".join(read_chunks(path)).rstrip())
        else:
            yield from (row._replace(folder=path.parent) for row in reader(path, column))


def _is_small(path: Location) -> bool:
    compressed = path.suffix.lower() in COMPRESSED
    return not compressed and path.stat().st_size <= MAX_DOCUMENT_FILE_BYTES
