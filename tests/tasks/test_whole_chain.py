"""The real lm-eval, on a local task."""

from pathlib import Path

import pytest

from quant_pipeline.schema.request import Request
from quant_pipeline.store.artifacts import Store
from quant_pipeline.tasks.checks import judge
from quant_pipeline.tasks.evaluate import evaluate, list_tasks, load_scored
from tests.assets.conftest import model as model
from tests.assets.conftest import quick as quick
from tests.assets.conftest import text as text
from tests.assets.helpers import as_flags, invoke, json_lines
from tests.local_tasks import forked_workers as forked_workers
from tests.local_tasks import write_task, write_tasks
from tests.tasks.by_hand import lm_eval_scores

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("light_runs")]


@pytest.fixture(scope="module")
def tasks(model, tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("tasks"), model)


@pytest.fixture
def run(model, quick, tasks):
    def run(*words):
        asked = ["--format", "mxfp4", *as_flags(quick), "--task-path", tasks, "--json"]
        asked += ["--device", "cpu"]
        (result,) = json_lines(invoke("run", model, *asked, *words).stdout)
        return result

    return run


@pytest.mark.usefixtures("forked_workers")
def test_a_task_without_a_recovery_is_refused_before_any_work(run, tasks):
    settings = {
        "output_type": "loglikelihood_rolling",
        "metric_list": [{"metric": "bits_per_byte"}],
    }
    write_task(tasks, "prose", [{"question": "", "answer": "Words."}], **settings)
    rehearsed = Store().keys("rehearsal")
    for name, said in (("Leters", "Did you mean letters?"), ("prose", "has no recovery")):
        result = run("--task", name)
        assert result["status"] == "refused" and said in str(result["findings"])
    assert Store().keys("rehearsal") == rehearsed


def test_the_original_scored_as_a_checkpoint_passes_the_tightest_gate(model, tasks, tmp_path):
    """Its workers are new processes, which must all find the task unchanged."""
    asked = {"task": ["letters"], "task_path": str(tasks), "min_recovery": "100%", "device": "cpu"}
    request = Request(model=str(model), revision="one", format="mxfp4", **asked)
    listed, scores = list_tasks(request, model), []
    for is_original in (True, False):
        out = tmp_path / str(is_original)
        assert evaluate(
            request, "transformers", listed, {}, model, is_original, out, ["cpu"]
        ).passed
        scores.append(load_scored(out, out))

    outcome = judge(request, "transformers", listed, *scores, cap=0)

    letters = outcome.facts["tasks"]["letters"]
    assert not outcome.findings and letters["interval"] == [1, 1] and letters["flipped"] == 0


@pytest.mark.usefixtures("forked_workers")
def test_the_gate_stops_a_worse_checkpoint_on_lm_evals_own_scores(run, model, tasks, tmp_path):
    asked = [
        "--task",
        "letters,next_letter",
        "--no-task-chat",
        "--answers",
        4,
        "--answer-tokens",
        8,
    ]
    # A promotion overrides the task whose six items decide nothing, and never the one that fails.
    failed = run(*asked, "--min-recovery", "99%", "--promote")
    assert failed["status"] == "failed" and not failed["checkpoints"]
    assert [one["rule"] for one in failed["findings"] if one["severity"] == "error"] == [
        "task-recovery"
    ]

    passed = run(*asked, "--min-recovery", "50%", "--promote")
    undecided = [one["subject"] for one in passed["findings"] if one["rule"] == "too-few-items"]
    assert undecided == ["next_letter"]
    assert passed["status"] == "published" and passed["tasks"] == failed["tasks"]
    assert len(Store().keys("original_tasks")) == len(Store().keys("checkpoint_tasks")) == 1
    letters, checkpoint = (
        passed["tasks"]["letters"],
        Path(passed["checkpoints"]["compressed-tensors"]),
    )
    assert letters["interval"][0] < letters["recovery"] < 1 and letters["flipped"] > 0
    assert passed["answers"]["prompts"] == 4
    assert "--recipe recipe.yaml --task-path DIR`" in (checkpoint / "README.md").read_text()
    compared = invoke("compare", model).stdout
    for page in (
        (checkpoint / "README.md").read_text(),
        Path(passed["report"]).read_text(),
        compared,
    ):
        assert f"{letters['recovery']:.1%}" in page

    by_hand = ["--model", "hf", "--model_args", f"pretrained={checkpoint}", "--device", "cpu"]
    theirs = lm_eval_scores(tmp_path, *by_hand, "--tasks", tasks / "letters.yaml")
    assert letters["quantized"] == theirs["letters"]
