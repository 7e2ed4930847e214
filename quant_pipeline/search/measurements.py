"""Measure the KL divergence of plans on data that calibration has not seen."""

import hashlib
import json
import statistics
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from quant_pipeline.calibration.calibrate import refit
from quant_pipeline.calibration.codes import Codes
from quant_pipeline.runtime.driver import run_model
from quant_pipeline.runtime.evaluation import measure_tokens
from quant_pipeline.runtime.ranks import ranks
from quant_pipeline.runtime.reference import Reference
from quant_pipeline.search.space import Plan


@dataclass(frozen=True)
class Measurement:
    codes: Codes
    sequence_kls: list[float]
    refitted: bool = False

    @property
    def kl(self) -> float:
        return statistics.fmean(self.sequence_kls)


@torch.no_grad()
def measure(reference: Reference, codes: Codes, refitted: bool = False) -> Measurement:
    reference = reference.own_share()
    sequences = reference.beside(run_model(reference.model, reference.tokens, codes.overlay))
    labels = reference.model.labels
    kls = [
        measure_tokens(log_probs_ref, log_probs_quant, labels(ids))[0].mean().item()
        for ids, log_probs_ref, log_probs_quant in sequences
    ]
    return Measurement(codes, [kl for rank_kls in ranks().gather(kls) for kl in rank_kls], refitted)


def measure_refit(
    reference: Reference, codes: Codes, plan: Plan, calibration: Tensor, scratch: Path
) -> Measurement | None:
    """Recalibrate with every layer in its planned format, and measure the result."""
    # The folder is named after the plan, so that an interrupted search resumes the right refit.
    folder = scratch / hashlib.sha256(json.dumps(plan).encode()).hexdigest()[:16]
    model = reference.model
    device = str(model.device)
    outcome = refit(model.folder, calibration, codes.spec, plan, folder, device, model.images)
    return (
        measure(reference, Codes(folder, device=device), refitted=True) if outcome.passed else None
    )
