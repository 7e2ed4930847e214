"""vLLM's CPU worker, extended for engine tests."""

from typing import Any

import torch
from vllm.v1.worker.cpu_worker import CPUWorker

from quant_pipeline.serving import torch_kernels
from quant_pipeline.serving.vllm_cpu.speculation import SpeculatingRunner

torch.ops._C.init_cpu_memory_env = lambda nodes: None  # type: ignore[attr-defined]


class EmulatingWorker(CPUWorker):
    def init_device(self) -> None:
        super().init_device()
        if self.vllm_config.speculative_config:
            self.model_runner = SpeculatingRunner(self.vllm_config, self.device)

    def load_model(self, **options: Any) -> None:
        """Load with new memory set to NaN, so that a weight that no file fills is noticed."""
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            super().load_model(**options)
        finally:
            torch.use_deterministic_algorithms(False)

    def draft_scores(self) -> list[float]:
        """Return the draft's log probabilities of the prompts that were scored, in their order."""
        return [score for scores in self.model_runner.draft_scores.values() for score in scores]

    def stop_rounding(self) -> None:
        """Turn off activation quantization in linear layers. Call this through /collective_rpc."""
        torch_kernels.rounds_inputs = False
