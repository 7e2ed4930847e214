"""An installed engine's server: start it on a folder, and ask it about some tokens."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quant_pipeline.checkpoint.config import context_length
from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.engines.engine import SERVERS
from quant_pipeline.engines.server import Launch
from quant_pipeline.formats.scheme import Quantizer
from quant_pipeline.schema.request import Options
from quant_pipeline.serving.launcher import Installation
from quant_pipeline.serving.logs import EngineFailure
from quant_pipeline.serving.runner import RunningServer, run_probe, run_server

logger = logging.getLogger(__name__)

CONTEXT = 1024
# A processor may cut one image into thousands of tokens.
CONTEXT_WITH_IMAGE = 8192
QUIET = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
# The first opens /collective_rpc. Another target device would switch the plugin off.
EMULATION = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_TARGET_DEVICE": "cuda", "CUDA_VISIBLE_DEVICES": ""}


@dataclass(frozen=True)
class ServerUnderTest:
    installed: Installation
    options: Options
    # The leased devices.
    devices: tuple[str, ...]
    # The folder for its logs.
    out: Path
    text_only: bool = False
    with_image: bool = False
    context: int = CONTEXT

    @property
    def name(self) -> str:
        return self.installed.engine

    @property
    def emulated(self) -> bool:
        return self.installed.emulated

    @property
    def gives_log_probabilities(self) -> bool:
        return bool(SERVERS[self.name].probe or SERVERS[self.name].score_prompt)

    def rounds(self, inputs: Quantizer | None) -> Quantizer | None:
        return inputs and replace(inputs, by_reciprocal=SERVERS[self.name].rounds_by_reciprocal)

    def log(self, suffix: str = "") -> Path:
        return self.out / f"{self.name}-server{suffix}.log"

    def with_options(self, **changes: Any) -> "ServerUnderTest":
        return replace(self, options=self.options.model_copy(update=changes))

    @contextmanager
    def serving(self, folder: Path, suffix: str = "") -> Iterator[RunningServer]:
        server, launch = SERVERS[self.name], self._launch(folder)
        words = [*server.serve(launch.checkpoint, launch.options), *server.test_flags(launch)]
        torch.cuda.empty_cache()
        logger.info("Starting %s. Its log is %s", self.name, self.log(suffix))
        with run_server(self._command(words), self.log(suffix)) as running:
            yield running

    def score(self, running: RunningServer, folder: Path, tokens: Tensor) -> Tensor | None:
        """The log probability of each token after a prompt's first, if the server gives it."""
        if not (ask := SERVERS[self.name].score_prompt):
            return None
        with running.expecting_usual_answers():
            model = str(folder.absolute())
            return _as_tensor([ask(running.post, model, row) for row in tokens.tolist()], tokens)

    def probe(self, folder: Path, tokens: Tensor) -> Tensor | None:
        """The same from a program of its own, which needs the GPUs that a server would hold."""
        if not (probe := SERVERS[self.name].probe):
            return None
        command = self._command(probe(self._launch(folder), tokens.tolist()))
        return _as_tensor(run_probe(command, self.out / f"{self.name}-probe.log"), tokens)

    def score_unrounded(
        self, running: RunningServer, folder: Path, tokens: Tensor
    ) -> Tensor | None:
        """Only an emulation can leave the inputs of its linear layers unrounded."""
        if not self.emulated:
            return None
        running.post("/collective_rpc", {"method": "stop_rounding"})
        return self.score(running, folder, tokens)

    def score_original(self, source: Path, tokens: Tensor) -> Tensor:
        plain = self.with_options(kv_cache=None)
        if (scores := plain.probe(source, tokens)) is None:
            with plain.serving(source, "-unquantized") as running:
                scores = plain.score(running, source, tokens)
        if scores is None:
            raise EngineFailure("it gives no log probabilities", "")
        return scores

    def context_for(self, folder: Path) -> int:
        wanted = CONTEXT_WITH_IMAGE if self.with_image and not self.emulated else self.context
        return min(wanted, context_length(read_config(folder)) or wanted)

    def _launch(self, folder: Path) -> Launch:
        config, context = read_config(folder), self.context_for(folder)
        options = self.with_options(tp=1).options if self.emulated else self.options
        text_only = self.text_only or self.emulated
        return Launch(str(folder.absolute()), options, self.devices[0], context, text_only, config)

    def _command(self, words: list[str]) -> list[str]:
        variables = QUIET | SERVERS[self.name].variables
        if self.emulated:
            variables |= EMULATION
        elif self.devices[0] != "cpu":
            leased = [torch.device(device).index or 0 for device in self.devices]
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            names = ",".join(visible.split(",")[i] if visible else str(i) for i in leased)
            variables |= {"CUDA_VISIBLE_DEVICES": names, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        return self.installed.launcher.command(words, variables)


def _as_tensor(scores: Any, tokens: Tensor) -> Tensor:
    try:
        return torch.tensor(scores, dtype=torch.float32).reshape(tokens[:, 1:].numel())
    except (TypeError, ValueError, RuntimeError):
        raise EngineFailure("it gave no log probability for some prompt tokens", "") from None
