"""What an earlier release promised to programs still holds. Additions are free."""

import ast
import json
from pathlib import Path

import quant_pipeline
from quant_pipeline.api import Refusal
from tests.compatibility.changes import changes, keys_of
from tests.compatibility.home import printed_by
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


def test_every_command_prints_the_keys_that_it_did(then):
    # The last run makes the copy that `check` reads. The earlier ones print the same keys.
    runs = [command for command in then if command.startswith("run")]
    commands = [command for command in then if command not in runs[:-1]]
    for command in commands:
        assert not changes(keys_of(then[command]), keys_of(printed_by(command)), command)


def test_no_rule_has_lost_its_id():
    sources = Path(quant_pipeline.__file__).parent.rglob("*.py")
    nodes = (node for source in sources for node in ast.walk(ast.parse(source.read_bytes())))
    assert set(RULE_IDS.split()) <= {node.value for node in nodes if isinstance(node, ast.Constant)}


def test_only_removals_and_changes_count():
    old = {"kept": [{"a": 1}], "changed": 1, "removed": 1}
    new = {"kept": [{"a": 1, "added": 2}], "changed": 2, "added": 1}
    assert changes(old, new) == ["/removed is gone", "/changed was 1, and is 2"]
    assert changes(keys_of([old]), keys_of([new])) == ["/removed is gone"]
