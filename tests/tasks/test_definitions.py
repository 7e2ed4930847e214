"""The tasks that publishers sign off with, from lm-eval's own definitions and on made-up rows."""

import json
import sys
from dataclasses import replace
from functools import partial

import datasets
import nltk
import pytest

from quant_pipeline.data.tokenizer import Tokenizer
from quant_pipeline.errors import Refusal
from quant_pipeline.schema.request import parse_options
from quant_pipeline.tasks import harness, worker
from quant_pipeline.tasks.checks import judge
from quant_pipeline.tasks.evaluate import SCORES, load_scored
from quant_pipeline.tasks.fingerprint import BUILT_IN_TASKS
from quant_pipeline.tasks.job import Job
from tests.chat_templates import OPENS_TRACE, tokenizer_with
from tests.tasks.by_hand import means

pytestmark = pytest.mark.slow

CONTEXT = 4096
SUMS = [{"question": f"{n} + {14 - n}?", "answer": "Add.\n#### 14"} for n in range(7)]
SUBJECTS = [file.stem.removeprefix("mmlu_pro_") for file in BUILT_IN_TASKS.glob("mmlu_pro/m*.yaml")]
EXAM = [
    {"question": f"{n}?", "options": ["No", "Yes"], "answer": "B", "category": subject}
    | {"cot_content": "A: Let's think step by step. The answer is (B)."}
    for subject in (subject.replace("_", " ") for subject in SUBJECTS)
    for n in range(6)
]
WRONG = {f"Incorrect Answer {n}": f"Wrong {n}" for n in (1, 2, 3)}
NO_COMMA = {"key": 1, "prompt": "Greet me.", "instruction_id_list": ["punctuation:no_comma"]}
PASSKEYS = [
    {"context": "The key is 71. " + "Grass. " * n, "input": "The key?", "answer": ["71"]}
    for n in (400, 500, 5000)
]


def right_choice(prompt):
    return f"So it is {prompt.partition(' Right')[0][-3:]}"


# Each task's folder, rows and right answer, and the label of its score.
TASKS = {
    "gsm8k": ("gsm8k", SUMS, "#### 14", "exact_match,strict-match"),
    "gsm8k_cot_zeroshot": ("gsm8k", SUMS, "It makes 14", "exact_match,flexible-extract"),
    "mmlu_pro": ("mmlu_pro", EXAM, "the answer is (B)", "exact_match,custom-extract"),
    "gpqa_diamond_cot_zeroshot": (
        "gpqa/cot_zeroshot",
        [{"Question": f"{n}?", "Correct Answer": "Right"} | WRONG for n in range(3)],
        right_choice,
        "exact_match,flexible-extract",
    ),
    "aime24": ("aime", [{"Problem": "6 x 7?", "Answer": 42}], "\\boxed{42}", "exact_match"),
    "ifeval": ("ifeval", [NO_COMMA | {"kwargs": [{"n": None}]}], "Hi", "prompt_level_strict_acc"),
    "infinitebench_passkey": ("infinitebench", PASSKEYS, "71", "score"),
}


class Replying:
    """A backend whose reasoning has wrong answers and stop strings. It records its requests."""

    def __init__(self, *answers):
        self.answers, self.asked = answers, []

    def generate_until(self, requests):
        self.asked += [request.args for request in requests]
        per_repeat = len(requests) // len(self.answers)
        answers = (self.answers[number // per_repeat] for number in range(len(requests)))
        trace = "<think>\nQuestion: Q: #### 9, or the answer is (A), \\boxed{9}"
        return [
            trace if a is None else f"{trace}</think>\n\n{a(r.args[0]) if callable(a) else a}</s>"
            for r, a in zip(requests, answers, strict=True)
        ]


@pytest.fixture
def job_for(tmp_path, monkeypatch):
    def no_download(*_, **__):
        return False

    monkeypatch.setattr(nltk, "download", no_download)
    monkeypatch.setattr(nltk.data, "path", [])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    # Indexing all of lm-eval's tasks would take most of the time.
    manager = partial(harness.TaskManager, include_defaults=False)
    monkeypatch.setattr(harness, "TaskManager", manager)
    tokenizer_with(OPENS_TRACE).save_pretrained(tmp_path)

    def job_for(name, rows=None, **settings):
        split = datasets.Dataset.from_list(rows or TASKS[name][1])
        splits = dict.fromkeys(("train", "validation", "test", "passkey"), split)
        monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: datasets.DatasetDict(splits))
        settings = {"chat": True, "context": CONTEXT, "reasoning_tokens": 1000} | settings
        folder = str(BUILT_IN_TASKS / TASKS[name][0])
        job = Job([name], folder, 3, original=str(tmp_path), **settings)
        listed = worker._list_tasks(job)
        listed[name]["settings"] = settings | {"sampling": job.sampling}
        return replace(job, listed=listed)

    return job_for


def scored(job, backend, folder):
    tasks = harness.score(job, backend, Tokenizer(folder))
    (folder / SCORES).write_text(json.dumps({"tasks": tasks, "answers": []}))
    return load_scored(folder, folder)


@pytest.mark.parametrize("name", TASKS)
def test_a_reasoning_model_that_answers_rightly_scores_one(name, job_for, tmp_path):
    job, backend = job_for(name), Replying(TASKS[name][2])
    result = scored(job, backend, tmp_path)
    assert means(result["tasks"]) == {name: 1} and result["metrics"] == {name: TASKS[name][3]}
    assert len(result["tasks"][name]) == job.listed[name]["items"]
    encode = partial(Tokenizer(tmp_path).encode, is_chat=True)
    needs = [len(encode(prompt)) + settings["max_gen_toks"] for prompt, settings in backend.asked]
    assert 1000 < max(needs) < job.listed[name]["tokens"] <= CONTEXT
    assert all(prompt.startswith("<s>") and not one["until"] for prompt, one in backend.asked)


def test_items_that_do_not_fit_are_left_out_and_counted(job_for, tmp_path):
    job = job_for("infinitebench_passkey")
    result = scored(job, Replying("71"), tmp_path)
    (finding,) = judge(parse_options({}), "vllm", job.listed, result, result, 0).findings
    assert finding.severity == "warning" and "1 of 3 items were left out" in finding.message
    with pytest.raises(Refusal, match="No prompt of infinitebench_passkey leaves room"):
        job_for("infinitebench_passkey", context=512)


def test_repeats_are_averaged_within_an_item(job_for, tmp_path):
    job = job_for("gsm8k", repeats=4, sampling={"do_sample": True, "temperature": 0.6})
    backend = Replying("#### 14", "#### 3", "#### 14", None)
    result = scored(job, backend, tmp_path)
    outcome = judge(parse_options({"task_repeats": 4}), "vllm", job.listed, result, result, 0)
    facts = outcome.facts["tasks"]["gsm8k"]
    assert (facts["items"], facts["repeats"], facts["original"]) == (3, 4, 0.5)
    assert "25% of the original's replies" in outcome.findings[0].message
    assert len(backend.asked) == 12 and backend.asked[0][1]["temperature"] == 0.6


def test_a_missing_package_or_resource_is_named_before_any_work(job_for, monkeypatch):
    counted = NO_COMMA | {"instruction_id_list": ["length_constraints:number_sentences"]}
    rows = [*TASKS["ifeval"][1], counted | {"kwargs": [{"n": None}]}]
    with pytest.raises(Refusal, match="needs NLTK's punkt_tab"):
        job_for("ifeval", rows)
    for name in [name for name in sys.modules if "ifeval" in name]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "langdetect", None)
    with pytest.raises(Refusal, match=r"ifeval needs a package .* langdetect"):
        job_for("ifeval")
