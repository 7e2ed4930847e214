"""The files around the weights: those that a checkpoint needs, and those that would mislead."""

import json
import shutil
from dataclasses import replace

import pytest

from tests.checks.helpers import caught, errors

GENERATION = "generation_config.json"


@pytest.fixture
def made(checkpoint, tmp_path):
    """A checkpoint whose source may be edited too."""
    made = checkpoint("fp8")
    return replace(made, source=shutil.copytree(made.source, tmp_path / "source"))


@pytest.mark.parametrize(
    ("before", "after", "is_error"),
    [
        ({"eos_token_id": [2, 7]}, None, True),
        ({"eos_token_id": [2, 7]}, {"eos_token_id": 2}, True),
        ({"eos_token_id": 2}, {"do_sample": True}, True),
        ({"stop_strings": "User:"}, {}, True),
        (None, {"eos_token_id": 7}, True),
        ({"eos_token_id": 2}, {"eos_token_id": [7, 2]}, False),
        ({"do_sample": True}, None, False),
    ],
)
def test_a_lost_stop_token_is_an_error(made, before, after, is_error):
    for folder, settings in ((made.source, before), (made.folder, after)):
        (folder / GENERATION).unlink()
        if settings is not None:
            (folder / GENERATION).write_text(json.dumps(settings))
    findings = made.check(source=True)
    caught(findings, "tokenizer-kept", GENERATION, "error" if is_error else "warning")
    assert bool(errors(findings)) == is_error
