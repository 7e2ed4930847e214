"""Score local tasks with the pipeline and with lm-eval's own command, to compare the two."""

import json
import runpy
import sys
from contextlib import chdir
from functools import partial
from statistics import fmean

import lm_eval.evaluator
import lm_eval.tasks

from quant_pipeline.schema.request import Request
from quant_pipeline.tasks.evaluate import evaluate, list_tasks, load_scored
from tests.forked import exit_code, forked
from tests.local_tasks import write_task

# The score is a hash of the reply, so equal scores mean equal replies.
HASHING = """
from zlib import crc32

def grade(row, replies):
    return {"exact_match": crc32(replies[0].encode()) % 1000 / 1000}
"""


def write_generating_task(folder, name, hashed=True, **generation):
    rows = [{"question": f"Question: {n} + {4 - n} =", "answer": "4"} for n in range(5)]
    write_task(
        folder,
        name,
        rows,
        output_type="generate_until",
        description="Add.",
        num_fewshot=1,
        fewshot_split="test",
        generation_kwargs={"until": ["\n"], "max_gen_toks": 4, "do_sample": False} | generation,
        metric_list=[{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    )
    if hashed:
        (folder / "hashing.py").write_text(HASHING)
        with (folder / f"{name}.yaml").open("a") as file:
            file.write("process_results: !function hashing.grade\n")
    return folder


def scored_items(model, tasks, names, out, engine="transformers", launchers=None, **options):
    options |= {"task": names, "task_path": str(tasks), "device": "cpu", "engine": engine}
    request = Request(model=str(model), revision="one", format="fp8", **options)
    listed = list_tasks(request, model)
    outcome = evaluate(request, engine, listed, launchers or {}, model, True, out, ["cpu"])
    assert outcome.passed, outcome.findings
    return load_scored(out, out)["tasks"]


def means(scored):
    return {name: fmean(item["score"] for item in items) for name, items in scored.items()}


def lm_eval_scores(out, *words):
    """Run `lm_eval`, and return each task's first score."""

    def run():
        # Indexing lm-eval's own tasks and describing the machine would take most of the time.
        lm_eval.tasks.TaskManager = partial(lm_eval.tasks.TaskManager, include_defaults=False)
        lm_eval.evaluator.add_env_info = lambda _: None
        sys.argv = ["lm_eval", *map(str, words), "--output_path", str(out)]
        runpy.run_module("lm_eval", run_name="__main__")

    out.mkdir(exist_ok=True)
    with chdir(out), forked(run, out / "log") as process:
        assert exit_code(process) == 0, (out / "log").read_text()
    (results,) = (json.loads(file.read_text())["results"] for file in out.rglob("results*.json"))
    return {name: one.get("acc,none", one.get("exact_match,none")) for name, one in results.items()}
