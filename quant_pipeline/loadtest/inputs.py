"""The inputs that every engine test shares."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quant_pipeline.calibration.codes import Codes
from quant_pipeline.checkpoint.adapter import Adapter
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.schema.request import Request


@dataclass(frozen=True)
class EngineTestSetup:
    request: Request
    # The original, unquantized model.
    model: StreamedModel
    codes: Codes
    tokenizer: Any
    # The held-out tokens without images, because only the embedded engine is scored on images.
    held_out: Tensor
    # The leased devices. A server gets all of them, and everything else runs on the first.
    devices: tuple[str, ...]
    # Where the engines' logs are kept.
    out: Path
    rehearsal: bool = False
    # A held-out sequence that has images, if any has.
    illustrated: Tensor | None = None
    # How often the export's MTP layer drafts the model's own choice, once that is measured.
    draft_agreement: float | None = None
    # The request's adapters, converted if the export is folded.
    adapters: tuple[Adapter, ...] = ()

    @property
    def source(self) -> Path:
        return self.model.folder

    @property
    def device(self) -> str:
        return self.devices[0]

    @property
    def device_kind(self) -> str:
        return self.model.device.type

    @property
    def compute_capability(self) -> str | None:
        if self.device_kind != "cuda":
            return None
        return "{}.{}".format(*torch.cuda.get_device_capability(self.device))
