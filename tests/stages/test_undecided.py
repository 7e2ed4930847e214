"""A limit that was asked for and is undecided holds back the release of any model."""

import pytest

from quant_pipeline.release.gates import undecided_limits
from quant_pipeline.schema.request import Request
from quant_pipeline.tasks.checks import judge
from tests.assets.conftest import model as model
from tests.assets.conftest import quick as quick
from tests.assets.conftest import text as text
from tests.assets.helpers import as_flags, invoke, json_lines
from tests.local_tasks import forked_workers as forked_workers
from tests.tasks.test_checks import LISTED, scored

RECOVERY, LENGTH = {"min_recovery": "99%"}, {"max_length_increase": "10%"}


@pytest.mark.parametrize(
    ("limit", "original", "ours"),
    [
        (RECOVERY, scored([1, 0] * 4), scored([0, 1] * 4)),
        (RECOVERY, scored([0] * 8), scored([0] * 8)),
        (LENGTH, scored([1], lengths=[20, 60]), scored([1], lengths=[60, 20])),
        (LENGTH, scored([1], lengths=[100] * 50), scored([1], lengths=[100] * 50)),
    ],
    ids=["few items", "original scores 0", "few prompts", "cap hides growth"],
)
def test_only_a_promotion_overrides_it(limit, original, ours):
    def blocking(**options):
        request = Request(model="org/model", revision="r", format="fp8", **options)
        findings = judge(request, "vllm", LISTED, original, ours, 100).findings
        return [(one.rule, one.severity) for one in undecided_limits(request, findings)]

    assert blocking(**limit) == blocking(**limit, trial=True) == [("gate-undecided", "error")]
    assert blocking(**limit, promote=True) == blocking() == []


@pytest.mark.slow
@pytest.mark.usefixtures("light_run", "forked_workers")
def test_it_publishes_and_delivers_nothing(model, quick, tmp_path):
    output = tmp_path / "output"
    asked = ["run", model, "--format", "mxfp8", *as_flags(quick), "--output", output]
    asked += ["--answers", 2, "--answer-tokens", 4, "--max-length-increase", "10%"]
    asked += ["--device", "cpu"]

    held, trial = invoke(*asked), invoke(*asked, "--trial")

    assert (held.exit_code, trial.exit_code) == (1, 1)
    assert "undecided" in held.stdout and "--promote" in held.stderr
    assert not [*output.rglob("*.safetensors")]
    assert "mxfp8" not in invoke("list", model, "--json").stdout

    promoted = invoke(*asked, "--promote", "--json")

    assert promoted.exit_code == 0 and json_lines(promoted.stdout)[0]["status"] == "published"
    assert [*output.rglob("*.safetensors")] and "mxfp8" in invoke("list", model, "--json").stdout
