"""What lm-eval is asked before any work."""

import importlib.metadata
import json
import random
import sys
from dataclasses import asdict
from functools import partial

import pytest

from quant_pipeline.errors import Refusal
from quant_pipeline.tasks import harness, worker
from quant_pipeline.tasks.harness import describe
from quant_pipeline.tasks.job import Job
from tests.local_tasks import write_task

pytestmark = pytest.mark.slow

ROWS = [{"question": f"{n} + 1 =", "choices": [*"abcdef"], "answer": 0} for n in range(8)]
SHUFFLING = """
import random

def shuffled(rows):
    return rows.map(lambda row: {"choices": random.sample(row["choices"], 6)})
"""


@pytest.fixture(autouse=True)
def no_bytecode(monkeypatch):
    """As in the evaluation's own process."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


def described(folder, name="sums"):
    """A run describes its tasks in a new process, where none of their code is loaded yet."""
    for key, module in [*sys.modules.items()]:
        if str(vars(module).get("__file__") if module else "").startswith(str(folder)):
            del sys.modules[key]
    return describe(Job([name], str(folder), None))[name]


def test_a_metric_that_no_item_gets_is_refused(tmp_path):
    metric = {"metric": "acc_norm", "aggregation": "mean", "higher_is_better": True}
    rows = [{"question": "1 + 1 =", "answer": "2"}]
    write_task(tmp_path, "sums", rows, output_type="loglikelihood", metric_list=[metric])
    with pytest.raises(Refusal, match="sums lists the metric acc_norm"):
        described(tmp_path)


@pytest.mark.parametrize(
    "text, said", [('task: sums\ndoc_to_text: "{{q}}\n', "line 2"), ("include: gone.yaml", "gone")]
)
def test_a_file_that_lm_eval_would_skip_is_named(tmp_path, text, said):
    (tmp_path / "sums.yaml").write_text(text)
    with pytest.raises(Refusal, match=rf"can't read .*sums\.yaml: .*{said}"):
        described(tmp_path)


def test_a_task_that_shuffles_its_choices_has_the_same_prompts_on_each_machine(tmp_path):
    def digest(folder, seed):
        write_task(folder, "sums", ROWS, output_type="multiple_choice", doc_to_choice="choices")
        (folder / "shuffling.py").write_text(SHUFFLING)
        with (folder / "sums.yaml").open("a") as file:
            file.write("process_docs: !function shuffling.shuffled\n")
        random.seed(seed)
        return described(folder)["digest"]

    assert digest(tmp_path / "here", 1) == digest(tmp_path / "there", 2)


GRADED = {
    "group.yaml": """
group: school
task: [{task: sums, fewshot_delimiter: ";"}]
aggregate_metric_list: [{metric: exact_match, weight_by_size: true, filter_list: [first]}]
""",
    "common.yaml": """
output_type: generate_until
num_fewshot: 0
generation_kwargs: {until: ["."], max_gen_toks: 4}
process_docs: !function grading.prepare
process_results: !function grading.grade
filter_list:
  - {name: first, filter: [{function: regex, regex_pattern: "[0-9]+"}, {function: take_first}]}
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true, ignore_case: true}]
""",
    "grading.py": """
import sys
from pathlib import Path

import regex

sys.path.append(str(Path(__file__).parent))
from near import is_near


def prepare(rows):
    return rows.map(lambda row: {"weight": 1})


def grade(row, answers):
    with Path(__file__).with_name("graded.log").open("a") as log:
        log.write("One more.")
    if answers[0] == "rare":
        from rarely.used import score

        return score(Path(__file__).with_name("synonyms.json"))
    return {"exact_match": is_near(answers[0], row["also"])}
""",
    "near.py": "def is_near(a, b):\n    return a == b\n",
    "rarely/used.py": "from .deeper import score\n",
    "rarely/deeper.py": "def score(file):\n    return {'exact_match': 0}\n",
    "synonyms.json": '{"two": 2}',
    "unused.py": "SPARE = 1\n",
}
# A file, some text in it, and what takes its place. None of them changes a prompt or a target.
EDITS = [
    ("grading.py", "answers[0], row", "answers[-1], row"),
    ("near.py", "a == b", "a != b"),
    ("rarely/deeper.py", ": 0", ": 1"),
    ("synonyms.json", "2", "3"),
    ("common.yaml", "[0-9]+", "[0-8]+"),
    ("common.yaml", "ignore_case: true", "ignore_case: false"),
    ("common.yaml", "max_gen_toks: 4", "max_gen_toks: 5"),
    ("group.yaml", 'fewshot_delimiter: ";"', "repeats: 2"),
    ("sums.jsonl", "two", "deux"),
]


def write_graded(folder):
    rows = [{"question": "1 + 1 =", "answer": "2", "also": "two"}]
    write_task(folder, "sums", rows, include="common.yaml")
    for name, text in GRADED.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def test_a_tasks_digest_holds_all_that_decides_its_scores(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    # Indexing lm-eval's own tasks would take most of the time.
    manager = harness.TaskManager
    monkeypatch.setattr(harness, "TaskManager", partial(manager, include_defaults=False))
    write_graded(tmp_path)
    digests = [described(tmp_path, "school")["digest"]]
    (tmp_path / "unused.py").write_text("SPARE = 2\n")
    assert described(tmp_path, "school")["digest"] == digests[0]

    for name, old, new in EDITS:
        (tmp_path / name).write_text((tmp_path / name).read_text().replace(old, new))
        digests.append(described(tmp_path, "school")["digest"])
        assert digests[-1] not in digests[:-1], (name, old)

    version = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: "99" if name == "regex" else version(name)
    )
    assert described(tmp_path, "school")["digest"] not in digests


def test_a_task_that_changed_since_it_was_keyed_is_not_scored(tmp_path, capsys):
    write_task(tmp_path, "sums", ROWS, output_type="multiple_choice", doc_to_choice="choices")
    job = Job(["sums"], str(tmp_path), None, {"sums": described(tmp_path)}, folder="model")
    write_task(tmp_path, "sums", ROWS[1:], output_type="multiple_choice", doc_to_choice="choices")
    (tmp_path / "job.json").write_text(json.dumps(asdict(job)))
    worker.main(tmp_path / "job.json", tmp_path / "scores.json")
    assert "sums changed during the run" in capsys.readouterr().out
    assert not (tmp_path / "scores.json").exists()
