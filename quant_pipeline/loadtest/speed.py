"""Measure a server's latency and throughput under concurrent requests."""

from dataclasses import asdict, dataclass
from pathlib import Path

from quant_pipeline.engines.engine import SERVERS
from quant_pipeline.loadtest.checks import NOT_TIMED, check_load
from quant_pipeline.loadtest.correctness import prompt_texts
from quant_pipeline.loadtest.inputs import EngineTestSetup
from quant_pipeline.loadtest.verdict import join
from quant_pipeline.process.progress import track
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.serving.load_client import LoadFigures, measure_load
from quant_pipeline.serving.logs import EngineFailure, explain_failure, logged_errors, read_log
from quant_pipeline.serving.runner import RunningServer
from quant_pipeline.serving.server import ServerUnderTest


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    answer_tokens: int
    # Each level sends `rounds` times its concurrency in requests, and at least `min_requests`.
    rounds: int
    min_requests: int


WORKLOADS = {"cpu": Workload(32, 8, rounds=1, min_requests=4), "cuda": Workload(256, 128, 4, 16)}
# For twins and emulations, which are not timed. It shows that the server batches and generates.
UNTIMED, UNTIMED_LEVELS = Workload(16, 4, rounds=1, min_requests=1), [2]


def measure(
    server: ServerUnderTest, running: RunningServer, setup: EngineTestSetup, folder: Path
) -> list[LoadFigures]:
    """Return the figures at each concurrency, stopping at the first level that has errors."""
    workload, concurrencies = WORKLOADS[setup.device_kind], setup.request.concurrency
    if server.emulated or setup.rehearsal:
        workload, concurrencies = UNTIMED, UNTIMED_LEVELS
    # The first round only warms the engine up, since first requests often compile kernels.
    rounds = [(1, 1)] + [
        (n, max(workload.min_requests, workload.rounds * n)) for n in concurrencies
    ]
    texts = prompt_texts(setup, sum(n for _, n in rounds), workload.prompt_tokens)
    body = {"model": str(folder.absolute()), "max_tokens": workload.answer_tokens, "temperature": 0}
    body |= SERVERS[server.name].stream_fields
    levels = []
    for concurrency, count in track(rounds, f"Loading {server.name}"):
        bodies = [body | {"prompt": next(texts)} for _ in range(count)]
        levels.append(measure_load(running.port, bodies, concurrency))
        if levels[-1].errors:
            break
    if levels[0].errors:
        raise running.failure(f"its first streamed request failed ({levels[0].first_error})")
    if workload is UNTIMED and levels[-1].errors:
        raise running.failure(f"a batch of requests failed ({levels[-1].first_error})")
    return levels[1:]


def judge_speed(
    server: ServerUnderTest, setup: EngineTestSetup, levels: list[LoadFigures]
) -> Outcome:
    if setup.rehearsal:
        return Outcome()
    if server.emulated:
        return Outcome({}, {"serves_under_load": [NOT_TIMED]})
    findings, log = check_load(server.name, setup.request, levels), read_log(server.log())
    if levels[-1].errors and logged_errors(log):
        what = f"it broke at {levels[-1].concurrency} concurrent requests"
        findings.append(explain_failure(server.name, EngineFailure(what, log)))
    outcome = Outcome(
        {"load": [asdict(level) for level in levels]}, {"serves_under_load": findings}
    )
    compared = setup.request.compare_original
    return join([outcome, _compare_original(server, setup, levels)]) if compared else outcome


def _compare_original(
    server: ServerUnderTest, setup: EngineTestSetup, levels: list[LoadFigures]
) -> Outcome:
    """Time the original too. A failure is only a warning, as the original may not fit in memory."""
    request = setup.request
    try:
        with server.with_options(tp=request.original_gpus).serving(
            setup.source, "-original"
        ) as running:
            original = measure(server, running, setup, setup.source)
            if original[-1].errors:
                raise running.failure(f"a request failed ({original[-1].first_error})")
    except EngineFailure as failure:
        message = f"The original was not measured. {explain_failure(server.name, failure).message}"
        return Outcome({}, {"serves_under_load": [rules.LOAD_ERRORS.warning(server.name, message)]})
    quantized_peak, original_peak = (
        max(level.tokens_per_second for level in run) for run in (levels, original)
    )
    # Throughput is compared for each GPU, as the original may have more of them.
    quantized_peak *= request.original_gpus / request.tp
    speed_up = round(quantized_peak / original_peak, 2) if original_peak else None
    return Outcome({"original_load": [asdict(level) for level in original], "speed_up": speed_up})
