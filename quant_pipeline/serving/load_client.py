"""Time concurrent streaming requests against an OpenAI-compatible server."""

import asyncio
import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp
import numpy as np

from quant_pipeline.serving.runner import HOST, REQUEST_TIMEOUT_SECONDS


@dataclass(frozen=True)
class LoadFigures:
    """The results at one concurrency. Times are medians and p99s, or None if unmeasured."""

    concurrency: int
    requests: int
    errors: int
    first_error: str | None
    first_token_ms: float | None
    first_token_p99_ms: float | None
    token_ms: float | None
    token_p99_ms: float | None
    tokens_per_second: float


@dataclass(frozen=True)
class Timing:
    tokens: int
    # Seconds from sending the request to the arrival of each chunk of text.
    arrivals: list[float]


def measure_load(
    port: int,
    bodies: Sequence[dict[str, Any]],
    concurrency: int,
    timeout: float = REQUEST_TIMEOUT_SECONDS,
) -> LoadFigures:
    """Send every body to /v1/completions, keeping `concurrency` of them in flight."""
    start = time.perf_counter()
    timings, errors = asyncio.run(_send_all(port, iter(bodies), concurrency, timeout))
    seconds = time.perf_counter() - start
    first_token_seconds = [timing.arrivals[0] for timing in timings if timing.arrivals]
    per_token_seconds = [
        (timing.arrivals[-1] - timing.arrivals[0]) / (timing.tokens - 1)
        for timing in timings
        if len(timing.arrivals) > 1 and timing.tokens > 1
    ]
    return LoadFigures(
        concurrency=concurrency,
        requests=len(timings) + len(errors),
        errors=len(errors),
        first_error=errors[0] if errors else None,
        first_token_ms=_percentile_ms(first_token_seconds, 50),
        first_token_p99_ms=_percentile_ms(first_token_seconds, 99),
        token_ms=_percentile_ms(per_token_seconds, 50),
        token_p99_ms=_percentile_ms(per_token_seconds, 99),
        tokens_per_second=round(sum(timing.tokens for timing in timings) / seconds, 2),
    )


async def _send_all(
    port: int, bodies: Iterator[dict[str, Any]], concurrency: int, timeout: float
) -> tuple[list[Timing], list[str]]:
    timings: list[Timing] = []
    errors: list[str] = []

    async def user(session: aiohttp.ClientSession) -> None:
        """Send requests until the first error, so that a hung server costs only one timeout."""
        try:
            for body in bodies:
                timings.append(await _stream(session, body))
        except TimeoutError:
            errors.append(f"no complete answer in {timeout:g} s")
        except (aiohttp.ClientError, ValueError, LookupError, TypeError, AttributeError) as error:
            errors.append(f"{type(error).__name__}: {error}"[:300])

    async with aiohttp.ClientSession(
        f"http://{HOST}:{port}",
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=timeout),
    ) as session:
        await asyncio.gather(*(user(session) for _ in range(concurrency)))
    return timings, errors


async def _stream(session: aiohttp.ClientSession, body: dict[str, Any]) -> Timing:
    start = time.perf_counter()
    arrivals: list[float] = []
    reported_tokens, finished = None, False
    async with session.post("/v1/completions", json=body | {"stream": True}) as response:
        if response.status != 200:
            raise ValueError(f"status {response.status}: {await response.text(errors='replace')}")
        async for line in response.content:
            data = line.removeprefix(b"data:").strip()
            if not line.startswith(b"data:") or data == b"[DONE]":
                continue
            event = json.loads(data)
            if event.get("error"):
                raise ValueError(event["error"])
            for choice in event["choices"]:
                if choice.get("text"):
                    arrivals.append(time.perf_counter() - start)
                finished |= choice.get("finish_reason") is not None
            if event.get("usage"):
                reported_tokens = int(event["usage"]["completion_tokens"])
    if not finished:
        raise ValueError("the stream ended without a finish reason")
    return Timing(len(arrivals) if reported_tokens is None else reported_tokens, arrivals)


def _percentile_ms(seconds: list[float], percent: int) -> float | None:
    return round(1000 * float(np.percentile(seconds, percent)), 1) if seconds else None
