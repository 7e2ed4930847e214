"""Put lm-eval's requests to a model as its users would: by its chat template and its settings."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from jinja2 import TemplateError
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

from quant_pipeline.data.chats import Chat, Message
from quant_pipeline.data.reasoning import (
    find_reasoning,
    render_direct_prompt,
    render_prompt,
    without_special_tokens,
)
from quant_pipeline.data.tokenizer import Tokenizer
from quant_pipeline.tasks.decoding import MIN_ANSWER_TOKENS, room_after
from quant_pipeline.tasks.job import ItemId, Job

# The generation setting that asks a backend to leave special tokens in its text.
SKIP_SPECIAL = "skip_special_tokens"


class DeployedLM(LM):
    """One suite's view of a backend, which is transformers, a server or lm-eval's dummy.

    lm-eval is run once for each of a job's repeats. Every repeat is generated during the first, so
    that a small task still fills the backend's batches.
    """

    tokenizer_name = ""

    def __init__(
        self,
        backend: Any,
        tokenizer: Tokenizer,
        job: Job,
        generates: bool,
        too_long: Iterable[ItemId] = (),
    ) -> None:
        super().__init__()
        self.backend, self.tokenizer, self.job, self.generates = backend, tokenizer, job, generates
        self.too_long = {(task, item) for task, item in too_long}
        self.reasoning = find_reasoning(tokenizer.inner) if job.chat else None
        # For each item, the share of its samples whose reasoning never ended.
        self.unfinished: dict[ItemId, float] = defaultdict(float)
        self._repeats: list[list[str]] = []

    def apply_chat_template(
        self, chat_history: list[Message], add_generation_prompt: bool = True
    ) -> str:
        def render(messages: list[Message]) -> str:
            # A choice is scored as the answer, and not as the start of a reasoning trace.
            if self.reasoning and add_generation_prompt and not self.generates:
                return render_direct_prompt(self.tokenizer.inner, Chat(messages))
            return render_prompt(self.tokenizer.inner, Chat(messages), not add_generation_prompt)

        try:
            return render(chat_history)
        except TemplateError:
            # Some templates have no system role, which is where lm-eval puts a task's instructions.
            if chat_history[0]["role"] != "system":
                raise
            system, first, *rest = chat_history
            return render(
                [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]
            )

    def tokens_needed(self, request: Any) -> int | None:
        """Return the context that a request takes, or None if the job's context is too short."""
        if request.request_type != "generate_until":
            needed = self._length("".join(request.args)) + 2
            return needed if needed <= self.job.context else None
        prompt, cap = self._length(request.args[0]), self._own_settings(request)["max_gen_toks"]
        if room_after(prompt, self.job.context) < min(cap, MIN_ANSWER_TOKENS):
            return None
        return prompt + self._settings(request)["max_gen_toks"] + 1

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        asked = [request for request in requests if item_of(request) not in self.too_long]
        results = iter(self.backend.loglikelihood(asked) if asked else ())
        return [(0.0, False) if item_of(r) in self.too_long else next(results) for r in requests]

    def loglikelihood_rolling(self, requests: list[Any]) -> Any:
        return self.backend.loglikelihood_rolling(requests)

    def generate_until(self, requests: list[Any]) -> list[str]:
        if not self._repeats:
            asked = [
                replace(request, arguments=(request.args[0], self._settings(request)))
                for request in requests
                if item_of(request) not in self.too_long
            ]
            replies = iter(self.backend.generate_until(asked * self.job.repeats) if asked else ())
            self._repeats = [
                [
                    "" if item_of(r) in self.too_long else self._answer(r, next(replies))
                    for r in requests
                ]
                for _ in range(self.job.repeats)
            ]
        return self._repeats.pop(0)

    def _settings(self, request: Any) -> dict[str, Any]:
        settings = self._own_settings(request) | self.job.sampling
        if self._may_reason(request):
            # A stop string must not end the reasoning, and its end marker may be a special token.
            cap = settings["max_gen_toks"] + self.job.reasoning_tokens
            settings |= {"until": [], "max_gen_toks": cap, SKIP_SPECIAL: False}
        room = room_after(self._length(request.args[0]), self.job.context)
        return settings | {"max_gen_toks": max(1, min(settings["max_gen_toks"], room))}

    def _answer(self, request: Any, reply: str) -> str:
        if not (self.reasoning and self._may_reason(request)):
            return reply
        if (answer := self.reasoning.answer_in(reply)) is None:
            self.unfinished[item_of(request)] += 1 / (self.job.repeats * request.repeats)
            return ""
        answer = postprocess_generated_text(answer, self._own_settings(request)["until"], None)
        return without_special_tokens(self.tokenizer.inner, answer)

    def _may_reason(self, request: Any) -> bool:
        return bool(self.reasoning and self.reasoning.can_follow(request.args[0]))

    def _own_settings(self, request: Any) -> dict[str, Any]:
        return dict(normalize_gen_kwargs(request.args[1]))

    def _length(self, text: str) -> int:
        return len(self.tokenizer.encode(text, self.job.chat))


def item_of(request: Any) -> ItemId:
    return request.task_name, request.doc_id
