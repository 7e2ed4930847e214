"""Chat tasks and tool calls on the emulated vLLM."""

from contextlib import contextmanager, nullcontext

import pytest

from quant_pipeline.serving.server import ServerUnderTest
from quant_pipeline.tasks.evaluate import ENVIRONMENT
from tests.conformance.emulation import tiny_model
from tests.conformance.test_emulation import errors, launcher  # noqa: F401
from tests.loadtest.exports import make_export
from tests.local_tasks import forked_workers, write_tasks  # noqa: F401
from tests.pairs import FULL_MATRIX
from tests.scripted_model import break_calls, build_calling_model, build_reasoning_model
from tests.tasks.by_hand import lm_eval_scores, means, scored_items, write_generating_task

pytestmark = pytest.mark.slow
rarely = pytest.mark.skipif(not FULL_MATRIX, reason="transformers runs this case by default")


@pytest.fixture
def on_vllm(launcher, forked_workers, monkeypatch):  # noqa: F811
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    return {"engine": "vllm", "launchers": {"vllm": launcher}, "concurrency": [1]}


def test_scores_with_the_template_are_those_of_lm_eval_by_hand(on_vllm, tmp_path, monkeypatch):
    model = tiny_model("llama", tmp_path / "model")
    tasks = write_generating_task(write_tasks(tmp_path / "tasks", model, items=8), "sums")
    serving, results = ServerUnderTest.serving, {}

    @contextmanager
    def also_by_hand(server, folder):
        with serving(server, folder) as running:
            yield running
            url = f"http://127.0.0.1:{running.port}/v1/completions"
            arguments = f"model={model},base_url={url},tokenizer_backend=huggingface"
            words = ["--model", "local-completions", "--model_args", arguments]
            words += ["--apply_chat_template", "--tasks", *tasks.glob("[ls]*.yaml")]
            results["by hand"] = lm_eval_scores(tmp_path / "theirs", *words)
            monkeypatch.setattr(ServerUnderTest, "serving", lambda *_: nullcontext(running))
            options = on_vllm | {"task_repeats": 2, "task_limit": 1}
            results["sampled"] = scored_items(model, tasks, "sums", tmp_path / "twice", **options)
            options["task_repeats"] = 3
            results["again"] = scored_items(model, tasks, "sums", tmp_path / "thrice", **options)

    monkeypatch.setattr(ServerUnderTest, "serving", also_by_hand)
    (tmp_path / "ours").mkdir()
    ours = means(scored_items(model, tasks, "letters,sums", tmp_path / "ours", **on_vllm))
    assert ours == pytest.approx(results["by hand"], abs=1e-9)
    # With one seed for all samples, a third would not move the item's mean.
    assert means(results["sampled"]) != pytest.approx(means(results["again"]))


@rarely
def test_reasoning_between_special_tokens_is_left_out(on_vllm, tmp_path):
    model = build_reasoning_model(tmp_path / "model")
    tasks = write_generating_task(tmp_path / "tasks", "sums", hashed=False, max_gen_toks=2)
    assert means(scored_items(model, tasks, "sums", tmp_path, **on_vllm)) == {"sums": 1}


@rarely
def test_an_export_that_breaks_only_tool_calls_is_caught(on_vllm, tmp_path):
    export = make_export(build_calling_model(tmp_path / "source"), tmp_path, "fp8", engine=["vllm"])
    damaged = export.damaged(tmp_path / "damaged", break_calls)
    outcome = damaged.load_test(tmp_path / "logs", on_vllm["launchers"])
    calls = {"calls": 8, "parse": 0, "same_function": 0, "against": "original"}
    assert errors(outcome.findings) == {"tool-calls"}
    assert outcome.facts["engines"]["vllm"]["tool_calls"] == calls
