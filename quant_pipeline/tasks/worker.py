"""Run an evaluation in its own process: `python -m quant_pipeline.tasks.worker JOB RESULT`.

It is separate because lm-eval seeds every global random generator, and runs a task's own Python.
"""

import gc
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from quant_pipeline.data.tokenizer import Tokenizer
from quant_pipeline.errors import Refusal
from quant_pipeline.serving.runner import PROBE_RESULT, RunningServer
from quant_pipeline.tasks.answers import describe_answer
from quant_pipeline.tasks.job import REQUEST_TIMEOUT_SECONDS, Answer, Job, Listed, Measured


def score_on_server(job: Job) -> Measured:
    """Score a model that a running server holds."""
    server = RunningServer(job.port or 0, Path("/dev/null"))
    body = {"model": job.folder, "max_tokens": job.answer_tokens, "temperature": 0}

    def ask(prompt: list[int]) -> Any:
        reply = server.post("/v1/completions", body | {"prompt": prompt}, REQUEST_TIMEOUT_SECONDS)
        text, tokens = reply["choices"][0]["text"], reply["usage"]["completion_tokens"]
        return describe_answer(text, tokens, job.answer_tokens)

    with ThreadPoolExecutor(job.concurrency) as pool:
        scored: Measured = {"tasks": {}, "answers": [*pool.map(ask, job.prompts)]}
    if job.tasks:
        from quant_pipeline.tasks.harness import score
        from quant_pipeline.tasks.served import ServedLM

        tokenizer = Tokenizer(Path(str(job.folder)), job.trust_remote_code)
        scored["tasks"] = score(job, ServedLM(job, tokenizer), tokenizer)
    return scored


def score_embedded(job: Job) -> Measured:
    """Load a model with transformers in this process, and score it."""
    from quant_pipeline.models.skeleton import trusting_remote_code
    from quant_pipeline.runtime.arithmetic import is_emulated
    from quant_pipeline.serving.embedded.worker import StrictArithmetic, Worker
    from quant_pipeline.tasks.batch_sizes import BatchSizes, retry_smaller_batches

    worker, trust = Worker(), {"trust_remote_code": True} if job.trust_remote_code else {}
    folder = Path(str(job.folder))
    worker.start(job.threads)
    worker.load(job.loader, str(folder), job.device, **trust)  # type: ignore[arg-type]
    tokenizer, sizes = Tokenizer(folder, job.trust_remote_code), BatchSizes(worker.model, folder)

    def answer_prompts() -> list[Answer]:
        size = sizes.for_generating(max(map(len, job.prompts)) + job.answer_tokens)
        return [
            describe_answer(tokenizer.decode(ids), len(ids), job.answer_tokens)
            for first in range(0, len(job.prompts), size)
            for ids in worker.generate(job.prompts[first : first + size], job.answer_tokens)
        ]

    scored: Measured = {"tasks": {}, "answers": []}
    slow = is_emulated(worker.model.get_input_embeddings().weight)
    with StrictArithmetic() if slow else nullcontext(), trusting_remote_code(job.trust_remote_code):
        if job.tasks:
            from quant_pipeline.tasks.batches import BatchedLM
            from quant_pipeline.tasks.harness import score

            # As on a server, a chat gets only the special tokens that its template writes.
            options = {"max_length": job.context, "add_bos_token": False if job.chat else None}
            backend = BatchedLM(worker.model, tokenizer.inner, sizes, **options)
            scored["tasks"] = score(job, backend, tokenizer)
        if job.prompts:
            scored["answers"] = retry_smaller_batches(answer_prompts)
    return scored


def _list_tasks(job: Job) -> dict[str, Listed]:
    if not job.tasks:
        return {}
    from quant_pipeline.tasks.harness import describe

    # Python's bytecode cache would miss an edit to a task's code that keeps the file's size and is
    # made within the same second.
    sys.dont_write_bytecode = True
    try:
        return describe(job)
    except ImportError as error:
        raise Refusal(
            f"{', '.join(job.tasks)} needs a package that is not installed: {error}.",
            "Install it. lm-eval has an extra for many tasks, as in pip install 'lm-eval[math]'.",
        ) from None
    except LookupError as error:
        if not (resource := re.search(r"nltk\.download\('(\w+)'\)", str(error))):
            raise
        raise Refusal(
            f"{', '.join(job.tasks)} needs NLTK's {resource[1]}, which could not be downloaded.",
            f"Run `python -m nltk.downloader {resource[1]}`, or set NLTK_DATA to a copy.",
        ) from None


def _changed_tasks(before: dict[str, Listed], now: dict[str, Listed]) -> list[str]:
    digests = {name: task["digest"] for name, task in now.items()}
    return [name for name, task in before.items() if task["digest"] != digests.get(name)]


def main(job_file: Path, result_file: Path) -> None:
    job, refusal = Job(**json.loads(job_file.read_text())), None
    try:
        listed = _list_tasks(job)
        if job.folder is None:
            result_file.write_text(json.dumps(listed))
        elif changed := _changed_tasks(job.listed, listed):
            raise Refusal(
                f"The definition, code or data of the task {changed[0]} changed during the run.",
                "Run again. If nobody edited it, have it build the same items each time it loads.",
            )
        else:
            result_file.write_text(
                json.dumps(score_on_server(job) if job.port else score_embedded(job))
            )
    except Refusal as error:
        refusal = [error.cause, error.fix]
    print(f"\n{PROBE_RESULT}{json.dumps(refusal)}", flush=True)


if __name__ == "__main__":
    # Garbage collection would otherwise scan torch's objects throughout the imports, and at exit.
    gc.set_threshold(100_000)
    main(*map(Path, sys.argv[1:]))
    gc.freeze()
