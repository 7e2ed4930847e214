import json
import random

import pytest

from tests.tiny_models import build_tiny_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return build_tiny_model("llama", tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    letters = random.Random(0)
    rows = [{"text": "".join(letters.choices("etaoin shrdlu", k=200))} for _ in range(64)]
    path = tmp_path_factory.mktemp("text") / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="session")
def quick(text):
    """Options that take a tiny model through the chain in seconds."""
    return {"calibration": [str(text)], "samples": 8, "length": 64, "method": "rtn"}
