"""Call lm-eval: find tasks, choose their metric, and read each item's score."""

import difflib
import random
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, mode
from typing import Any

import datasets
import numpy as np
import torch
import yaml
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator import evaluate
from lm_eval.models.dummy import DummyLM
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from quant_pipeline.data.tokenizer import Tokenizer
from quant_pipeline.errors import Refusal
from quant_pipeline.tasks.deployed import DeployedLM, item_of
from quant_pipeline.tasks.fingerprint import code_digest, definition_of, digest_of
from quant_pipeline.tasks.job import Item, ItemId, Job, Listed


@dataclass(frozen=True)
class Suite:
    """Tasks whose items are pooled under one name."""

    tasks: list[Any]
    metric: str
    filters: tuple[str, ...]

    @property
    def generates(self) -> bool:
        return any(task.OUTPUT_TYPE == "generate_until" for task in self.tasks)

    def label(self, filter: str) -> str:
        return self.metric if filter == "none" else f"{self.metric},{filter}"


def describe(job: Job) -> dict[str, Listed]:
    """Describe and hash each task.

    Building every prompt and scoring a dummy model here reveals mistakes before any work starts.
    """
    started, loaded_before, manager = time.time(), dict(sys.modules), _manager(job)
    listed: dict[str, Listed] = {}
    suites = {}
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
        _samples(suite, DummyLM(), 1, chat=False)
        modules = [
            module for key, module in [*sys.modules.items()] if loaded_before.get(key) is not module
        ]
        suites[name] = suite
        listed[name] = {
            "metric": suite.label(suite.filters[0]),
            "items": items,
            "digest": digest_of([contents, code_digest(suite.tasks, modules, started)]),
            "needs_log_probabilities": any(t.OUTPUT_TYPE != "generate_until" for t in suite.tasks),
            "generates": suite.generates,
        }
    if job.original:
        tokenizer = Tokenizer(Path(job.original), job.trust_remote_code)
        for name, suite in suites.items():
            _measure_prompts(name, suite, listed[name], job, tokenizer)
    return listed


def _measure_prompts(name: str, suite: Suite, task: Listed, job: Job, tokenizer: Tokenizer) -> None:
    """Add the context that a task needs to its description, and the items that don't fit."""
    model = DeployedLM(DummyLM(), tokenizer, replace(job, repeats=1), suite.generates)
    _samples(suite, model, job.limit, job.chat)
    needs = [(item_of(r), model.tokens_needed(r)) for one in suite.tasks for r in one.instances]
    too_long = {item for item, tokens in needs if tokens is None}
    if len(too_long) == task["items"]:
        raise Refusal(
            f"No prompt of {name} leaves room for an answer in a context of {job.context} tokens.",
            "Raise --context if the model has a longer one, or choose a task with shorter prompts.",
        )
    task["items"] -= len(too_long)
    task["too_long"] = sorted(too_long)
    task["tokens"] = max(tokens for item, tokens in needs if tokens and item not in too_long)


def score(job: Job, backend: Any, tokenizer: Tokenizer) -> dict[str, dict[str, list[Item]]]:
    """Return each task's items under each of its filters."""
    scored = {}
    for name, suite in _suites(_manager(job), job.tasks):
        too_long = job.listed[name].get("too_long", ())
        model = DeployedLM(backend, tokenizer, job, suite.generates, too_long)
        samples: dict[str, dict[ItemId, list[Item]]] = defaultdict(lambda: defaultdict(list))
        for _ in range(job.repeats if suite.generates else 1):
            for filter, item, sample in _samples(suite, model, job.limit, job.chat):
                if item not in model.too_long:
                    samples[filter][item].append(sample)
        scored[name] = {
            suite.label(filter): [
                _pooled(repeats, model.unfinished[item])
                for item, repeats in samples[filter].items()
            ]
            for filter in suite.filters
        }
    return scored


def _samples(
    suite: Suite, model: Any, limit: int | None, chat: bool
) -> list[tuple[str, ItemId, Item]]:
    """Run lm-eval once, as its command does, and return each item's result under each filter."""
    _seed()
    torch.manual_seed(DEFAULT_OTHER_SEED)
    for task in suite.tasks:
        task.set_config("num_fewshot", task.get_config("num_fewshot") or 0)
        task.set_fewshot_seed(DEFAULT_OTHER_SEED)
    results = evaluate(
        model,
        {"tasks": {task.task_name: task for task in suite.tasks}, "groups": {}},
        limit=limit,
        bootstrap_iters=0,
        apply_chat_template=chat,
        fewshot_as_multiturn=True,
    )
    samples = []
    for task in suite.tasks:
        for sample in results["samples"][task.task_name]:
            if suite.metric not in sample:
                raise Refusal(
                    f"The task {task.task_name} lists the metric {suite.metric}, but its items "
                    "get no such score.",
                    "Correct its metric_list: acc suits a choice, and exact_match generated text.",
                )
            item = _item(sample, suite.metric, task.OUTPUT_TYPE)
            samples.append((sample["filter"], (task.task_name, sample["doc_id"]), item))
    return samples


def _pooled(samples: list[Item], unfinished: float) -> Item:
    """Make one item of its samples, which are not independent evidence about the task."""
    return {
        "score": fmean(sample["score"] for sample in samples),
        "answer": mode(sample["answer"] for sample in samples),
        "response": digest_of([sample["response"] for sample in samples]),
        "unfinished": unfinished,
    }


def _seed() -> None:
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)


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
        _seed()
        loaded = manager.load([name])
        averages = [
            (group.aggregate_metric_list or [None])[0] for group in loaded["groups"].values()
        ]
        tasks = [*map(_with_fixed_items, loaded["tasks"].values())]
        if averages and all(average and average.weight_by_size for average in averages):
            suites = [_suite(task, averages[0].metric) for task in tasks]
            if len({(suite.metric, suite.filters) for suite in suites}) == 1:
                yield name, Suite(tasks, suites[0].metric, suites[0].filters)
                continue
        yield from ((task.task_name, _suite(task)) for task in tasks)


def _with_fixed_items(task: Any) -> Any:
    """Prepare a task's items once.

    lm-eval prepares them for the prompts and again for the scores, and counts on the cache of
    `datasets` to get the same ones. Without it, GPQA would be scored against reshuffled choices.
    """
    _seed()
    items = task.eval_docs
    setattr(task, "test_docs" if task.has_test_docs() else "validation_docs", lambda: items)
    return task


def _suite(task: Any, preferred: str = "") -> Suite:
    """Choose a task's metric: one that is a mean in which higher is better."""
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
    filters = tuple(filter.name for filter in task._filters)
    return Suite([task], preferred if preferred in metrics else metrics[0], filters)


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
