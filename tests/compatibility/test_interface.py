"""What an earlier release promised to programs still holds. Additions are free."""

import json
from pathlib import Path

import pytest

from quant_pipeline.api import Refusal
from quant_pipeline.schema.rules import RULES
from tests.compatibility.changes import changes, keys_of
from tests.compatibility.home import MODEL, RECORDS, printed_by, unpack, using
from tests.compatibility.interface import describe_interface

RULE_IDS = """
    answers-agree beats-nearest bit-budget calibration-path config-kept engine-architecture
    engine-format engine-not-run engine-ran enough-real-tokens exclusions-match expert-coverage
    first-forward function-kept fused-agree gate-command gate-engine-ran gate-regression
    held-out-overlap layers-quantized load-errors load-limit load-not-tested packed-values
    quality-budget quality-limit request resources scales-consumed scales-finite shard-groups
    tensor-names tensors-match-scheme tokenizer-kept trial unexpected-error weights-kept
"""


def test_the_api_flags_run_config_and_definitions_are_unchanged(record):
    assert not changes(json.loads((record / "interface.json").read_text()), describe_interface())


def test_a_refusal_has_a_cause_and_a_fix():
    refusal = Refusal("Why.", "How.")
    assert (refusal.cause, refusal.fix) == ("Why.", "How.")


@pytest.fixture(scope="module", params=sorted(RECORDS.iterdir()), ids=lambda path: path.name)
def repeated(request, tmp_path_factory):
    """What each recorded command printed then, and what it prints now on the recorded home."""
    folder = tmp_path_factory.mktemp("recorded")
    then = unpack(request.param, folder)
    # The last run makes the copy that `check` reads. The earlier ones print the same keys.
    skipped = [command for command in then if command.startswith("run")][:-1]
    with using(folder):
        now = {command: printed_by(command) for command in then if command not in skipped}
    return folder, then, now


def test_every_command_prints_the_keys_that_it_did(repeated):
    _, then, now = repeated
    for command in now:
        assert not changes(keys_of(then[command]), keys_of(now[command])), command


def test_a_folded_calibration_is_not_reused_by_default(repeated):
    folder, _, now = repeated
    (result,) = now[f"run {MODEL} --format nvfp4 --output copy"]
    assert "calibrated_model" not in result["reused"]
    card = Path(folder, result["checkpoints"]["compressed-tensors"], "README.md")
    assert "is a drop-in" in card.read_text()


def test_no_rule_has_lost_its_id():
    assert set(RULE_IDS.split()) <= RULES.keys()


def test_only_removals_and_changes_count():
    old = {"kept": [{"a": 1}], "changed": 1, "removed": 1}
    new = {"kept": [{"a": 1, "added": 2}], "changed": 2, "added": 1}
    assert changes(old, new) == ["/removed is gone", "/changed was 1, and is 2"]
    assert changes(keys_of([old]), keys_of([new])) == ["/removed is gone"]
