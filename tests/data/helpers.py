import json
import random

from quant_pipeline.data.documents import Tally, read_documents
from quant_pipeline.data.sources import open_source

WORDS = [
    "river",
    "stone",
    "market",
    "window",
    "engine",
    "garden",
    "letter",
    "winter",
    "bridge",
    "candle",
    "forest",
    "pocket",
]


def stories(count, words=20, seed=0):
    """Distinct texts, each of which repeats its own number so that any stretch tells its origin."""
    chance = random.Random(seed)
    return [
        " ".join(f"{chance.choice(WORDS)}#{seed}.{number}#" for _ in range(words))
        for number in range(count)
    ]


def write_jsonl(path, rows):
    records = ({"text": row} if isinstance(row, str) else row for row in rows)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read(source, column=None, render=lambda chat: None):
    """The texts of a source, and what became of its rows."""
    tally = Tally("source")
    documents = read_documents(open_source(str(source)).rows(column), render, tally, set(), column)
    return [document.text for document in documents], tally


def errors(outcome, check):
    return [finding for finding in outcome.checks[check] if finding.severity == "error"]
