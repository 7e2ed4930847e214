"""Choose how many prompts transformers scores or answers at once."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from quant_pipeline.data.generation import kv_cache_bytes
from quant_pipeline.devices.attempts import retry_smaller
from quant_pipeline.models.skeleton import load_config
from quant_pipeline.models.token_mixers import ignores_left_padding
from quant_pipeline.runtime.memory import how_many

T = TypeVar("T")

MAX_BATCH_SIZE = {"cpu": 32, "cuda": 128}
# The bytes for each logit and its log probability, if both are float32.
LOGIT_BYTES = 8
# The bytes of a layer's temporaries, for each token and each channel of the hidden state.
TEMPORARY_BYTES = 128


@dataclass
class BatchSizes:
    """Sizes for sequences of a given length, by the free memory. Each retry halves them."""

    model: Any
    folder: Path

    def for_scoring(self, tokens: int) -> int:
        """Scored sequences are padded on the right, which no causal model can see."""
        return self._fitting(tokens, LOGIT_BYTES * self.model.config.get_text_config().vocab_size)

    def for_generating(self, tokens: int) -> int:
        return self._fitting(tokens, 0) if self._can_pad_prompts else 1

    @cached_property
    def _can_pad_prompts(self) -> bool:
        return ignores_left_padding(load_config(self.folder))

    def _fitting(self, tokens: int, output_bytes: int) -> int:
        temporaries = TEMPORARY_BYTES * self.model.config.get_text_config().hidden_size
        size = tokens * (output_bytes + temporaries) + kv_cache_bytes(self.model, tokens)
        return how_many(size, MAX_BATCH_SIZE[self.model.device.type], self.model.device)


def retry_smaller_batches(work: Callable[[], T]) -> T:
    return retry_smaller(
        work, "Score on a server with --engine, or choose shorter tasks or --answer-tokens."
    )
