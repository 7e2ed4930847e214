"""Score one model on a request's tasks and prompts, on the engine that will serve it."""

import json
import sys
import tempfile
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

from quant_pipeline.checkpoint.config import context_length
from quant_pipeline.checkpoint.encoded import prequantized_method
from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.devices.gpus import device_kind
from quant_pipeline.engines.engine import SERVERS, parse_engine
from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.schema.request import Request
from quant_pipeline.serving.launcher import Launchers, find_installation
from quant_pipeline.serving.logs import READ_THE_LOG, EngineFailure, explain_failure
from quant_pipeline.serving.runner import HOST, run_probe
from quant_pipeline.serving.selection import emulation_obstacle, how_to_run, runners_for
from quant_pipeline.tasks.answers import prompt_texts
from quant_pipeline.tasks.decoding import REASONING_TOKENS, sampling_settings
from quant_pipeline.tasks.job import Item, Job, Listed, Scored

SCORES = "scores.json"
# The default number of prompts and token limit for each answer, by kind of device.
DEFAULT_ANSWERS = {"cuda": (256, 4096), "cpu": (32, 256)}
# A server's context is rounded up to this, which leaves room for another checkpoint's template.
CONTEXT_STEP = 1024
# A task is scored by the first filter with which the original reaches this share of its best score.
FILTER_SHARE = 0.9
TIMEOUT_SECONDS = 7 * 24 * 3600
# Without these, lm-eval's client would send loopback traffic, and any OpenAI key, to a proxy.
ENVIRONMENT = {
    "no_proxy": HOST,
    "NO_PROXY": HOST,
    "OPENAI_API_KEY": "none",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def answer_size(request: Request) -> tuple[int, int]:
    """Return the number of prompts to answer, and the token limit for each answer."""
    count, cap = DEFAULT_ANSWERS[device_kind(request.device)]
    size = request.answers or count, request.answer_tokens or cap
    return size if request.measures_answers else (0, 0)


def fitting_cap(request: Request, folder: Path) -> int:
    """Return a token limit for answers that fits the model's context, as servers require.

    The default limit is lowered to fit. A limit that the user gave is refused if it doesn't fit.
    """
    count, cap = answer_size(request)
    context = _context(request, folder)
    if not (count and context):
        return cap
    longest = max(map(len, _prompts(request, folder)))
    room = context - longest - 1  # SGLang also rejects a request that fills the context exactly.
    if room < (request.answer_tokens or 1):
        cause = (
            f"Answers of {cap} tokens don't fit in the context of {context}, "
            f"after prompts of up to {longest}."
        )
        fix = f"Give --answer-tokens {room} or less." if room > 0 else "Leave answers unmeasured."
        raise Refusal(cause, fix)
    return min(cap, room)


def list_tasks(request: Request, original: Path | None) -> dict[str, Listed]:
    """Describe the request's tasks, refusing any that is unknown, broken or lacks a metric.

    `original` holds the original model's config and tokenizer, which decide how the tasks are
    prompted. Without it, they can be described but not scored.
    """
    if not request.task:
        return {}
    if not find_spec("lm_eval"):
        raise Refusal("--task needs lm-eval.", "Install it: pip install 'quant-pipeline[tasks]'.")
    if request.task_path and not Path(request.task_path).is_dir():
        cause = f"--task-path {request.task_path} is not a folder."
        raise Refusal(cause, "Give the folder that holds the tasks' YAML files.")
    settings = _settings(request, original) if original else {}
    job = replace(
        _job(request), original=str(original.absolute()) if original else None, **settings
    )
    with tempfile.TemporaryDirectory() as folder:
        try:
            listed = _run(job, Path(folder), {})
        except EngineFailure as failure:
            cause = explain_failure("lm-eval", failure).message.rpartition("Its log says: ")[2]
            kind = Unavailable if "ConnectionError" in cause else Refusal
            fix = "Check the task's YAML file, and that its data set can be read from here."
            raise kind(f"lm-eval can't build {', '.join(request.task)}: {cause}.", fix) from None
    if job.repeats > 1 and not any(task["generates"] for task in listed.values()):
        raise Refusal(
            "--task-repeats samples generated answers, and these tasks only rank given choices.",
            "Leave it out, or add a task that generates.",
        )
    return {name: task | {"settings": settings} for name, task in listed.items()}


def _settings(request: Request, original: Path) -> dict[str, Any]:
    """Return the fields of `Job` that depend on the original model."""
    from quant_pipeline.data.tokenizer import Tokenizer

    has_template = bool(Tokenizer(original, request.trust_remote_code).inner.chat_template)
    if request.task_chat and not has_template:
        raise Refusal("--task-chat is set, but the model has no chat template.", "Leave it out.")
    chat, repeated = has_template and request.task_chat is not False, _job(request).repeats > 1
    return {
        "chat": chat,
        "sampling": sampling_settings(original, repeated) if chat or repeated else {},
        "context": _context(request, original) or Job.context,
        "reasoning_tokens": request.context or REASONING_TOKENS[device_kind(request.device)],
    }


def _context(request: Request, folder: Path) -> int | None:
    return request.context or context_length(read_config(folder))


def scoring_engine(
    request: Request, launchers: Launchers, listed: dict[str, Listed], source_bytes: int
) -> str:
    """Return the first engine whose server can score the tasks, or else the embedded engine."""
    scores_prompts = any(task["needs_log_probabilities"] for task in listed.values())
    embedded, obstacles = None, []
    for engine in request.engine:
        name, runners = (
            parse_engine(engine).name,
            runners_for(engine, request, launchers, source_bytes),
        )
        embedded = engine if runners.embedded else embedded
        if name == "transformers":
            obstacle = "transformers can't hold the whole model here.", how_to_run(engine)
        elif scores_prompts and not SERVERS[name].score_prompt:
            cause = f"{name} gives no log probabilities of a prompt."
            obstacle = cause, "Add vllm or sglang to --engine, or choose tasks that generate."
        elif not runners.server:
            cause = f"No {name} that can serve it is configured here."
            obstacle = cause, how_to_run(engine, or_emulate=True)
        elif too_large := emulation_obstacle(find_installation(name, runners.server), source_bytes):
            obstacle = too_large
        else:
            return engine
        obstacles.append(obstacle)
    if embedded:
        return embedded
    causes, fixes = zip(*obstacles, strict=True)
    raise Refusal(f"Tasks and answers need an engine that runs. {' '.join(causes)}", fixes[0])


def evaluate(
    request: Request,
    engine: str,
    listed: dict[str, Listed],
    launchers: Launchers,
    folder: Path,
    is_original: bool,
    out: Path,
    devices: list[str],
) -> Outcome:
    """Score the model in `folder`, writing the scores and the logs to `out`."""
    import torch

    from quant_pipeline.loadtest.on_transformers import usual_loader
    from quant_pipeline.models.skeleton import build_skeleton
    from quant_pipeline.serving.server import ServerUnderTest

    name, cap = parse_engine(engine).name, answer_size(request)[1]
    prompts = _prompts(request, folder)
    job = replace(_job(request), listed=listed, folder=str(folder.absolute()))
    settings = next((task["settings"] for task in listed.values()), {})
    job = replace(job, prompts=prompts, answer_tokens=cap, **settings)
    try:
        if name == "transformers":
            # Dequantize a pre-quantized source ourselves: transformers can't read some, and
            # quantizes the activations of others.
            dequantize = is_original and prequantized_method(folder)
            loader = None if dequantize else usual_loader(build_skeleton(folder), with_images=False)
            job = replace(job, loader=loader, device=devices[0], threads=torch.get_num_threads())
            torch.cuda.empty_cache()
            _run(job, out, {})
        else:
            installed = find_installation(name, launchers[name])
            context = _served_context(job, _context(request, folder))
            server = ServerUnderTest(installed, request, tuple(devices), out, context=context)
            server = server.with_options(context=request.context or context)
            server = server.for_original() if is_original else server
            with server.serving(folder) as running:
                job = replace(job, port=running.port, concurrency=max(request.concurrency))
                _run(job, out, ENVIRONMENT)
    except EngineFailure as failure:
        subject = "the original" if is_original else "the checkpoint"
        message = f"It could not be scored. {explain_failure(name, failure).message}"
        return Outcome(
            {}, {"tasks_recover": [rules.TASKS_RAN.error(subject, message, READ_THE_LOG)]}
        )
    return Outcome()


def load_scored(folder: Path, original: Path) -> Scored:
    """Read a model's scores, under the filters that the original's scores in `original` choose.

    A task's first filter often wants a phrase that only few-shot examples teach, and then scores
    every model near 0.
    """
    ours, theirs = (json.loads((path / SCORES).read_text()) for path in (folder, original))
    metrics = {name: _fitting_filter(by_filter) for name, by_filter in theirs["tasks"].items()}
    tasks = {name: ours["tasks"][name][metric] for name, metric in metrics.items()}
    return {"tasks": tasks, "metrics": metrics, "answers": ours["answers"]}


def _fitting_filter(by_filter: dict[str, list[Item]]) -> str:
    means = {label: fmean(item["score"] for item in items) for label, items in by_filter.items()}
    best = max(means.values())
    return next(label for label in means if best - means[label] <= (1 - FILTER_SHARE) * abs(best))


def _served_context(job: Job, limit: int | None) -> int:
    """Return the context that the longest request needs, as more would only take GPU memory."""
    needs = [task["tokens"] for task in job.listed.values()]
    needs += [len(prompt) + job.answer_tokens + 1 for prompt in job.prompts]
    rounded = (max(needs) // CONTEXT_STEP + 2) * CONTEXT_STEP
    return min(rounded, limit or rounded)


def _prompts(request: Request, folder: Path) -> list[list[int]]:
    from quant_pipeline.data.tokenizer import Tokenizer
    from quant_pipeline.loadtest.on_transformers import encode_prompt

    tokenizer = Tokenizer(folder, request.trust_remote_code).inner
    texts = prompt_texts(answer_size(request)[0])
    return [encode_prompt(tokenizer, text, thinking=True) for text in texts]


def _job(request: Request) -> Job:
    job = Job(
        request.task, request.task_path, request.task_limit, repeats=request.task_repeats or 1
    )
    return replace(job, trust_remote_code=request.trust_remote_code)


def _run(job: Job, out: Path, variables: dict[str, str]) -> Any:
    """Run a job in a worker process, and return its result."""
    out.mkdir(parents=True, exist_ok=True)
    (job_file := out / "job.json").write_text(json.dumps(asdict(job)))
    # Fix the hash seed, so that a task that takes its choices from a set orders them the same way
    # in every process.
    environment = [
        "env",
        "PYTHONHASHSEED=0",
        *(f"{name}={value}" for name, value in variables.items()),
    ]
    worker = [
        sys.executable,
        "-P",
        "-m",
        "quant_pipeline.tasks.worker",
        str(job_file),
        str(out / SCORES),
    ]
    if refusal := run_probe([*environment, *worker], out / "lm-eval.log", TIMEOUT_SECONDS):
        raise Refusal(*refusal)
    return json.loads((out / SCORES).read_text())
