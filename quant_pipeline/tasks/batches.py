"""Run lm-eval's requests on transformers in batches, with the results of running them singly."""

from collections.abc import Callable
from typing import Any

import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.models.utils_hf import stop_sequences_criteria
from torch import Tensor

from quant_pipeline.tasks.batch_sizes import BatchSizes, retry_smaller_batches
from quant_pipeline.tasks.deployed import SKIP_SPECIAL


class BatchedLM(HFLM):
    """lm-eval's own `batch_size="auto"` allows for the model's whole context, so it picks 1."""

    def __init__(self, model: Any, tokenizer: Any, sizes: BatchSizes, **options: Any) -> None:
        super().__init__(model, tokenizer=tokenizer, backend="causal", **options)
        self.sizes, self.skips_special = sizes, True

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> Any:
        tokens = self._longest(["".join(request.args) for request in requests])
        return self._run(super().loglikelihood, requests, lambda: self.sizes.for_scoring(tokens))

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> Any:
        prompts, settings = zip(*(request.args for request in requests), strict=True)
        prompt = self._longest([*prompts])
        answer = max(
            normalize_gen_kwargs(one, self.max_gen_toks)["max_gen_toks"] for one in settings
        )
        return self._run(
            super().generate_until, requests, lambda: self.sizes.for_generating(prompt + answer)
        )

    def tok_decode(self, tokens: Any, skip_special_tokens: bool = True) -> Any:
        return super().tok_decode(tokens, skip_special_tokens and self.skips_special)

    def _longest(self, texts: list[str]) -> int:
        return min(self.max_length, max(len(self.tok_encode(text)) for text in {*texts}))

    def _run(self, method: Callable[..., Any], requests: list[Any], size: Callable[[], int]) -> Any:
        def attempt() -> Any:
            self.batch_size_per_gpu = size()
            return method(requests)

        return retry_smaller_batches(attempt)

    def _model_generate(
        self, context: Tensor, max_length: int, stop: list[str], **options: Any
    ) -> Tensor:
        """Stop each row at its own stop string.

        lm-eval lets a row run on until every row has met the same string. That is slow, and what
        follows a special token would stay in the answer, because decoding drops that token.
        """
        self.skips_special = options.pop(SKIP_SPECIAL, True)
        criteria = stop_sequences_criteria(self.tokenizer, stop, context.shape[1], len(context))

        def has_stopped(tokens: Tensor, scores: Any, **_: Any) -> Tensor:
            criteria(tokens.cpu(), scores)
            stopped = torch.tensor([criterion.done_tracker for criterion in criteria]).any(0)
            return stopped.to(tokens.device)

        if not options.get("temperature"):
            options.pop("temperature", None)
            options["do_sample"] = bool(options.get("do_sample"))
        # `generate` pads a finished row only if it has an end token.
        if self.model.generation_config.eos_token_id is None:
            options.setdefault("eos_token_id", self.eot_token_id)
        return self.model.generate(
            input_ids=context,
            max_length=max_length,
            stopping_criteria=[has_stopped],
            pad_token_id=self.tokenizer.pad_token_id,
            use_cache=True,
            **options,
        )
