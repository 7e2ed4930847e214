"""Check that an engine's tool calls still parse, and name the function that the original's do.

KL on ordinary text can't see this, as a call's few marker tokens may never occur there.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from quant_pipeline.checkpoint.config import context_length
from quant_pipeline.checkpoint.files import read_config, read_object
from quant_pipeline.data.chats import Chat
from quant_pipeline.data.prompts import SUBJECTS
from quant_pipeline.data.reasoning import find_reasoning, render_direct_prompt, render_prompt
from quant_pipeline.data.tokenizer import Tokenizer
from quant_pipeline.data.tool_syntax import CallParser, find_call_parser, tool
from quant_pipeline.loadtest.inputs import EngineTestSetup
from quant_pipeline.schema import rules
from quant_pipeline.schema.facts import ToolCallFacts
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.serving.embedded.fresh_process import FreshProcess
from quant_pipeline.serving.logs import EngineFailure
from quant_pipeline.serving.runner import RunningServer
from quant_pipeline.serving.server import ServerUnderTest

# Each function's name, description and parameter, and a request that calls for it.
FUNCTIONS = (
    ("search_news", "Find today's news.", "query", "What is in today's news about {}?"),
    ("create_reminder", "Set a reminder.", "text", "Remind me to read about {}."),
    ("find_book", "Search the library.", "subject", "Does the library have a book on {}?"),
    ("generate_image", "Draw a picture.", "prompt", "Draw me a picture of {}."),
)
# The number of requests and the cap on a reply, by the kind of device.
SIZES = {"cuda": (64, 192), "cpu": (8, 48)}
# The check fails if more than this share of the calls is shown to be lost, with 95% confidence.
LOST_LIMIT, STANDARD_ERRORS = 0.1, 1.96

Names = list[str | None]


@dataclass(frozen=True)
class ToolProbe:
    """Requests that each call for one of two functions, and the parser for the replies."""

    setup: EngineTestSetup
    parse: CallParser
    chats: list[Chat]
    intended: Names
    cap: int

    @classmethod
    def of(cls, setup: EngineTestSetup, emulated: bool = False) -> Self | None:
        """Return None for a twin, and for a model whose chat template takes no tools."""
        file = setup.source / "generation_config.json"
        stops = (read_object(file) if file.is_file() else {}).get("eos_token_id")
        stops = stops if isinstance(stops, list) else [stops]
        if setup.rehearsal or not (parse := find_call_parser(setup.tokenizer, stops)):
            return None
        count, cap = SIZES["cpu" if emulated else setup.device_kind]
        chats, intended = [], Names()
        for number in range(count):
            turn, place = divmod(number, len(FUNCTIONS))
            offered = sorted([FUNCTIONS[place], FUNCTIONS[place - 1 - turn % 3]])
            tools = [tool(name, text, key, f"The {key}.") for name, text, key, _ in offered]
            request = FUNCTIONS[place][3].format(SUBJECTS[(number + turn) % len(SUBJECTS)])
            chats.append(Chat([{"role": "user", "content": request}], tools))
            intended.append(FUNCTIONS[place][0])
        probe = cls(setup, parse, chats, intended, cap)
        context = setup.request.context or context_length(read_config(setup.source)) or math.inf
        return probe if probe.tokens_needed < context else None

    @property
    def tokens_needed(self) -> int:
        return max(map(len, self._prompts(self.setup.source)[1])) + self.cap + 1

    def ask_embedded(self, process: FreshProcess, folder: Path) -> Names:
        tokenizer, prompts = self._prompts(folder)
        size = SIZES["cpu"][0]
        return [
            self.parse(tokenizer.decode(ids))
            for first in range(0, len(prompts), size)
            for ids in process.call(
                "generate", prompts=prompts[first : first + size], length=self.cap
            )
        ]

    def ask_server(self, running: RunningServer, folder: Path) -> Names:
        body = {"model": str(folder.absolute()), "max_tokens": self.cap, "temperature": 0}
        body |= {"skip_special_tokens": False, "spaces_between_special_tokens": False}

        def ask(prompt: list[int]) -> str | None:
            reply = running.post("/v1/completions", body | {"prompt": prompt})
            return self.parse(reply["choices"][0]["text"])

        concurrency = max(self.setup.request.concurrency)
        with running.expecting_usual_answers(), ThreadPoolExecutor(concurrency) as pool:
            return [*pool.map(ask, self._prompts(folder)[1])]

    def _prompts(self, folder: Path) -> tuple[Tokenizer, list[list[int]]]:
        """Render the requests with a folder's own template, and with no room for reasoning."""
        tokenizer = Tokenizer(folder, self.setup.request.trust_remote_code)
        render: Callable[..., str] = (
            render_direct_prompt if find_reasoning(tokenizer.inner) else render_prompt
        )
        return tokenizer, [tokenizer.encode(render(tokenizer.inner, c), True) for c in self.chats]


def judge_served_calls(server: ServerUnderTest, probe: ToolProbe, calls: Names) -> Outcome:
    """Judge a server's calls by the requests, and serve the original only if they seem broken."""
    outcome = judge_calls(server.name, probe.intended, calls, "requests")
    if outcome.passed:
        return Outcome(outcome.facts)
    original = server.for_original()
    try:
        with original.serving(probe.setup.source, "-tool-calls") as running:
            return judge_calls(server.name, probe.ask_server(running, probe.setup.source), calls)
    except EngineFailure:
        message = f"{outcome.findings[0].message} The original could not be served to compare."
        fix = "Give the original enough GPUs with --original-tp."
        doubt = rules.TOOL_CALLS.unchecked(server.name, message, fix)
        return Outcome(outcome.facts, {"within_quality_limit": [doubt]})


def judge_calls(
    engine: str,
    expected: Names,
    calls: Names,
    against: Literal["original", "requests"] = "original",
) -> Outcome:
    """Compare calls with the expected ones, on the requests for which a call is expected."""
    if not any(expected):
        message = f"The original made no call that parses for any of {len(expected)} requests."
        return Outcome({}, {"within_quality_limit": [rules.TOOL_CALLS.info(engine, message, "")]})
    pairs = [(name, call) for name, call in zip(expected, calls, strict=True) if name]
    parsed, same = sum(bool(call) for _, call in pairs), sum(name == call for name, call in pairs)
    facts: ToolCallFacts = {
        "calls": len(pairs),
        "parse": parsed / len(pairs),
        "same_function": same / len(pairs),
        "against": against,
    }
    asked = "that the original makes" if against == "original" else "that the requests ask for"
    message = (
        f"Of {len(pairs)} tool calls {asked}, {parsed} parse and {same} name the same function."
    )
    lost, findings = 1 - facts["same_function"], []
    if _at_least(lost, len(pairs)) > LOST_LIMIT:
        findings.append(rules.TOOL_CALLS.error(engine, message))
    elif lost > LOST_LIMIT:
        findings.append(rules.TOOL_CALLS.warning(engine, message))
    return Outcome({"tool_calls": facts}, {"within_quality_limit": findings})


def _at_least(share: float, count: int) -> float:
    """Return the lower end of Wilson's interval for a share."""
    prior = STANDARD_ERRORS**2 / count
    spread = math.sqrt(prior * share * (1 - share) + prior**2 / 4)
    return (share + prior / 2 - spread) / (1 + prior)
