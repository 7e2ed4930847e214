"""Call lm-eval: find tasks, choose their metric, and read each item's score."""

import difflib
import random
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import yaml
from lm_eval import simple_evaluate
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.models.dummy import DummyLM
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from quant_pipeline.errors import Refusal
from quant_pipeline.tasks.fingerprint import code_digest, definition_of, digest_of
from quant_pipeline.tasks.job import Item, Job, Listed


@dataclass(frozen=True)
class Suite:
    """Tasks whose items are pooled under one name."""

    tasks: list[Any]
    metric: str
    filter: str


def describe(job: Job) -> dict[str, Listed]:
    """Describe and hash each task.

    Building every prompt and scoring a dummy model here reveals mistakes before any work starts.
    """
    started, loaded_before, manager = time.time(), dict(sys.modules), _manager(job)
    listed: dict[str, Listed] = {}
    for name, suite in _suites(manager, job.tasks):
        contents, items = [], 0
        for task in suite.tasks:
            task.set_fewshot_seed(DEFAULT_OTHER_SEED)
            task.build_all_requests(limit=job.limit)
            # Hash the whole row, because `process_results` may read columns that no prompt shows.
            rows = [
                (request.doc, request.args, task.doc_to_target(request.doc))
                for request in task.instances
            ]
            contents.append(digest_of([definition_of(task), rows]))
            items += len({request.doc_id for request in task.instances})
        _score_suite(suite, DummyLM(), 1, manager)
        modules = [
            module for key, module in [*sys.modules.items()] if loaded_before.get(key) is not module
        ]
        kinds = {task.OUTPUT_TYPE for task in suite.tasks}
        listed[name] = {
            "metric": suite.metric if suite.filter == "none" else f"{suite.metric},{suite.filter}",
            "items": items,
            "digest": digest_of([contents, code_digest(suite.tasks, modules, started)]),
            "needs_log_probabilities": kinds != {"generate_until"},
        }
    return listed


def score(job: Job, model: Any) -> dict[str, list[Item]]:
    manager = _manager(job)
    return {
        name: _score_suite(suite, model, job.limit, manager)
        for name, suite in _suites(manager, job.tasks)
    }


def _score_suite(suite: Suite, model: Any, limit: int | None, manager: Any) -> list[Item]:
    results = simple_evaluate(
        model, tasks=suite.tasks, limit=limit, bootstrap_iters=0, task_manager=manager
    )
    items = []
    for task in suite.tasks:
        for sample in results["samples"][task.task_name]:
            if suite.metric not in sample:
                raise Refusal(
                    f"The task {task.task_name} lists the metric {suite.metric}, but its items "
                    "get no such score.",
                    "Correct its metric_list: acc suits a choice, and exact_match generated text.",
                )
            if sample["filter"] == suite.filter:
                items.append(_item(sample, suite.metric, task.OUTPUT_TYPE))
    return items


def _manager(job: Job) -> Any:
    # `datasets` identifies `process_docs` only by name, so its cache would survive an edit to it.
    datasets.disable_caching()
    # Try the user's tasks alone first, because indexing lm-eval's thousands of tasks is slow.
    manager = TaskManager(include_path=job.task_path, include_defaults=False)
    if not all(name in manager.all_subtasks for name in job.tasks):
        if job.task_path:
            _refuse_unreadable(Path(job.task_path))
        manager = TaskManager(include_path=job.task_path)
    for name in (name for name in job.tasks if name not in manager.all_tasks):
        by_lower_case = {known.lower(): known for known in manager.all_tasks}
        close = difflib.get_close_matches(name.lower(), by_lower_case, 1)
        fix = f"Did you mean {by_lower_case[close[0]]}? " if close else ""
        fix += "`lm_eval ls tasks` lists them, and --task-path adds your own *.yaml files."
        raise Refusal(f"lm-eval has no task named {name!r}.", fix)
    return manager


def _refuse_unreadable(folder: Path) -> None:
    """Refuse a task file that can't be parsed. lm-eval would skip it silently, and might use a
    built-in task of the same name.
    """
    for file in sorted(folder.rglob("*.yaml")):
        try:
            load_yaml(file, resolve_func=False)
        except (yaml.YAMLError, OSError, ValueError) as error:
            cause = f"lm-eval can't read {file}: {' '.join(str(error).split())}."
            raise Refusal(cause, "Correct that file, or move it out of --task-path.") from None


def _suites(manager: Any, names: list[str]) -> Iterator[tuple[str, Suite]]:
    """Yield each task's suite. A group is pooled if that reproduces lm-eval's own group score."""
    for name in names:
        # Seed as `lm_eval` does, because some tasks, such as GPQA, shuffle their choices as they
        # load.
        random.seed(DEFAULT_RANDOM_SEED)
        np.random.seed(DEFAULT_OTHER_SEED)
        loaded = manager.load([name])
        averages = [
            (group.aggregate_metric_list or [None])[0] for group in loaded["groups"].values()
        ]
        tasks = [*loaded["tasks"].values()]
        if averages and all(average and average.weight_by_size for average in averages):
            suites = [_suite(task, averages[0].metric) for task in tasks]
            if len({(suite.metric, suite.filter) for suite in suites}) == 1:
                yield name, Suite(tasks, suites[0].metric, suites[0].filter)
                continue
        yield from ((task.task_name, _suite(task)) for task in tasks)


def _suite(task: Any, preferred: str = "") -> Suite:
    """Choose a task's first filter, and a metric that is a mean in which higher is better."""
    is_unsafe = getattr(task, "UNSAFE_CODE", False)
    if is_unsafe or getattr(task, "MULTIMODAL", False):
        what = "runs the code that a model writes" if is_unsafe else "needs images or sound"
        raise Refusal(f"The task {task.task_name} {what}.", "Run it in a watch list's `command`.")
    metrics = [
        metric
        for metric, aggregate in task.aggregation().items()
        if aggregate.__name__ == "mean" and task.higher_is_better().get(metric)
    ]
    if not metrics:
        raise Refusal(
            f"No metric of {task.task_name} is a mean of items' scores in which higher is better, "
            "so it has no recovery.",
            "Choose a task that has acc or exact_match. Every run reports perplexity.",
        )
    return Suite([task], preferred if preferred in metrics else metrics[0], task._filters[0].name)


def _item(sample: dict[str, Any], metric: str, kind: str) -> Item:
    answer = sample["filtered_resps"]
    if kind == "multiple_choice":
        answer = max(range(len(answer)), key=lambda choice: sample["filtered_resps"][choice][0])
    elif kind != "generate_until":
        answer = None
    value = float(sample[metric])
    return {
        "score": value,
        "answer": digest_of([answer, value]),
        "response": digest_of(sample["resps"]),
    }
