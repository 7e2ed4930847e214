"""vLLM's CPU worker, with what a judge needs of it."""

from typing import Any

import torch
from vllm.v1.worker.cpu_worker import CPUWorker

from quant_pipeline.vllm_cpu import arithmetic

torch.ops._C.init_cpu_memory_env = lambda nodes: None  # type: ignore[attr-defined]


class EmulatingWorker(CPUWorker):
    def load_model(self, **options: Any) -> None:
        """A weight that no file fills, such as a lost expert's, is NaN and not stale memory."""
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            super().load_model(**options)
        finally:
            torch.use_deterministic_algorithms(False)

    def stop_rounding(self) -> None:
        """From now on, linear layers take their inputs as they come. Call by /collective_rpc."""
        arithmetic.rounds_inputs = False
