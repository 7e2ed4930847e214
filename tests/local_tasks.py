"""Small lm-eval tasks that need no network, and whose answers a tiny random model can know."""

import json
import random

import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer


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
