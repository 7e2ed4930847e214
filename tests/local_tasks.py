"""Small lm-eval tasks that need no network, and whose answers a tiny random model can know."""

import json
import random
from importlib import import_module
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from quant_pipeline.serving.runner import PROBE_RESULT
from quant_pipeline.tasks import evaluate, worker
from tests.forked import exit_code, forked


@pytest.fixture
def forked_workers(monkeypatch):
    """Fork each evaluation's process from this one, so that lm-eval is imported only once."""

    def run_probe(command, log, timeout):
        job, scores = map(Path, command[-2:])
        if json.loads(job.read_text())["tasks"]:
            import_module("quant_pipeline.tasks.harness")
        with forked(lambda: worker.main(job, scores), log) as process:
            assert exit_code(process) == 0
        return json.loads(log.read_text().rpartition(PROBE_RESULT)[2])

    monkeypatch.setattr(evaluate, "run_probe", run_probe)


def write_task(folder, name, rows, **settings):
    folder.mkdir(exist_ok=True)
    data = folder / f"{name}.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "doc_to_text": "question",
        "doc_to_target": "answer",
        "target_delimiter": "",
    }
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(task | settings))


@torch.no_grad()
def write_tasks(folder, source, items=60):
    """`letters` and `next_letter`. Nine answers in ten are those that the source itself gives."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer, chance, rows = AutoTokenizer.from_pretrained(source), random.Random(0), []
    for number in range(items):
        question, choices = (
            "".join(chance.choices("etaoinshr", k=12)),
            chance.sample("etaoinshr", 4),
        )
        logits = model(torch.tensor([tokenizer.encode(question)])).logits[0, -1]
        scores = logits[[tokenizer.encode(one)[-1] for one in choices]]
        answer = scores.argmax() if number % 10 else scores.argmin()
        rows.append({"question": question, "choices": choices, "answer": int(answer)})
    accuracy = {"metric": "acc", "aggregation": "mean", "higher_is_better": True}
    choosing = {"output_type": "multiple_choice", "doc_to_choice": "choices"}
    write_task(folder, "letters", rows, **choosing, metric_list=[accuracy])
    write_task(
        folder,
        "next_letter",
        [{"question": row["question"], "answer": "e"} for row in rows[:6]],
        output_type="generate_until",
        generation_kwargs={"until": ["\n"], "max_gen_toks": 2, "do_sample": False},
        metric_list=[accuracy | {"metric": "exact_match"}],
    )
    return folder
