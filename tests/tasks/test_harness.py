"""What lm-eval is asked before any work."""

import random

import pytest

from quant_pipeline.errors import Refusal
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


def described(folder, name="sums"):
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
