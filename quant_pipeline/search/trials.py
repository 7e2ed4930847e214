"""Measure plans on the search's own text, which neither calibration nor the report uses."""

import hashlib
import json
import statistics
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from quant_pipeline.calibration.calibrate import refit
from quant_pipeline.calibration.codes import Codes
from quant_pipeline.models.evaluation import measure_tokens, run_model
from quant_pipeline.models.layer import Batch, HiddenStates
from quant_pipeline.models.streaming import StreamedModel
from quant_pipeline.search.space import Plan


@dataclass(frozen=True)
class Trial:
    codes: Codes
    sequence_kls: list[float]
    refitted: bool = False

    @property
    def kl(self) -> float:
        return statistics.fmean(self.sequence_kls)


@dataclass(frozen=True)
class Judge:
    model: StreamedModel
    tokens: Tensor
    # The original's last hidden states, from which its predictions follow cheaply.
    reference: Tensor

    @torch.no_grad()
    def measure(self, codes: Codes, refitted: bool = False) -> Trial:
        original = HiddenStates([Batch(self.tokens, self.reference, [])])
        quantized = run_model(self.model, self.tokens, codes.overlay)
        predictions = map(self.model.log_probabilities, (original, quantized))
        kls = [
            measure_tokens(want, got, ids)[0].mean().item()
            for ids, want, got in zip(self.tokens, *predictions, strict=True)
        ]
        return Trial(codes, kls, refitted)

    def measure_refit(
        self, codes: Codes, plan: Plan, calibration: Tensor, scratch: Path
    ) -> Trial | None:
        """Calibrate again, so that each layer is fitted beside the neighbours that it will have."""
        # Named after the plan, so that an interrupted search resumes the right refit.
        folder = scratch / hashlib.sha256(json.dumps(plan).encode()).hexdigest()[:16]
        folder.mkdir(parents=True, exist_ok=True)
        device = str(self.model.device)
        outcome = refit(self.model.folder, calibration, codes.recipe, plan, folder, device)
        return self.measure(Codes(folder), refitted=True) if outcome.passed else None


def reference_states(model: StreamedModel, tokens: Tensor) -> Tensor:
    return torch.cat([batch.hidden.cpu() for batch in run_model(model, tokens)])
