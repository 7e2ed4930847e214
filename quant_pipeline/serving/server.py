"""Start an installed engine's server on a checkpoint, and query it for log probabilities."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quant_pipeline.checkpoint.adapter import Adapter
from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.data.mistral import relies_on_tekken
from quant_pipeline.devices.attempts import release_cached_memory
from quant_pipeline.engines.engine import SERVERS
from quant_pipeline.engines.server import Launch, ServedAdapter
from quant_pipeline.engines.serving import is_weight_only
from quant_pipeline.formats.scheme import Quantizer, Scheme
from quant_pipeline.schema.request import Options
from quant_pipeline.serving.cpu_engines import CPU_ENGINES
from quant_pipeline.serving.launcher import Installation
from quant_pipeline.serving.logs import EngineFailure
from quant_pipeline.serving.runner import RunningServer, run_probe, run_server

logger = logging.getLogger(__name__)

CONTEXT = 1024
QUIET = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
# Dev mode enables /collective_rpc. Any target device but "cuda" would disable the CPU plugin.
EMULATION = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_TARGET_DEVICE": "cuda", "CUDA_VISIBLE_DEVICES": ""}
# An emulation quantizes the activations that the engine would on this GPU.
EMULATED_GPU = "b200"
# The request that tells each engine's CPU plugin to stop quantizing activations.
STOP_ROUNDING: dict[str, tuple[str, dict[str, Any]]] = {
    "vllm": ("/collective_rpc", {"method": "stop_rounding"}),
    "sglang": ("/stop_rounding", {}),
}
# The request for the MTP layer's log probabilities, for each CPU plugin that can speculate.
DRAFT_SCORES = {"vllm": ("/collective_rpc", {"method": "draft_scores"})}


@dataclass(frozen=True)
class ServerUnderTest:
    installed: Installation
    options: Options
    # The leased devices.
    devices: tuple[str, ...]
    # The folder for the server's logs.
    out: Path
    text_only: bool = False
    context: int = CONTEXT
    # Drops the tensors that the caller keeps on the GPUs. It is called before each start.
    unload: Callable[[], None] = lambda: None
    adapters: tuple[Adapter, ...] = ()

    @property
    def name(self) -> str:
        return self.installed.engine

    @property
    def emulated(self) -> bool:
        return self.installed.emulated

    @property
    def gives_log_probabilities(self) -> bool:
        return bool(SERVERS[self.name].probe or SERVERS[self.name].score_prompt)

    @property
    def proves_deviations(self) -> bool:
        """Whether a deviation on the unquantized model would show on a GPU too."""
        return not self.emulated or CPU_ENGINES[self.name].proves_deviations

    @property
    def drafts_with_mtp(self) -> bool:
        return SERVERS[self.name].drafts_with_mtp(self.options.deployment.engine_words(self.name))

    def rounds(self, layout: str, scheme: Scheme) -> Quantizer | None:
        """Return a scheme's activation quantizer with this engine's own rounding arithmetic."""
        is_skipped = self.emulated and is_weight_only(self.name, layout, scheme, EMULATED_GPU)
        inputs = None if is_skipped else scheme.inputs
        return inputs and replace(inputs, by_reciprocal=SERVERS[self.name].rounds_by_reciprocal)

    def log(self, suffix: str = "") -> Path:
        return self.out / f"{self.name}-server{suffix}.log"

    def with_options(self, **changes: Any) -> "ServerUnderTest":
        return replace(self, options=self.options.model_copy(update=changes))

    def for_original(self) -> "ServerUnderTest":
        """Return the server for the unquantized model, with its own number of GPUs."""
        return self.with_options(kv_cache=None, tp=self.options.original_gpus)

    @contextmanager
    def serving(self, folder: Path, suffix: str = "") -> Iterator[RunningServer]:
        words = SERVERS[self.name].serve(self._launch(folder))
        self._free_gpus()
        logger.info("Starting %s. Its log is %s", self.name, self.log(suffix))
        with run_server(self._command(words), self.log(suffix)) as running:
            yield running

    def score(
        self, running: RunningServer, folder: Path, tokens: Tensor, **fields: str
    ) -> Tensor | None:
        """Return each prompt token's log probability after the first, or None if unsupported."""
        if not (ask := SERVERS[self.name].score_prompt):
            return None

        def post(path: str, body: dict[str, Any]) -> Any:
            return running.post(path, body | fields)

        with running.expecting_usual_answers():
            model = str(folder.absolute())
            return _as_tensor([ask(post, model, row) for row in tokens.tolist()], tokens)

    def score_adapters(self, running: RunningServer, folder: Path, tokens: Tensor) -> list[Tensor]:
        field = str(SERVERS[self.name].choose_adapter)
        scores = (self.score(running, folder, tokens, **{field: x.name}) for x in self.adapters)
        return [one for one in scores if one is not None]

    def probe(self, folder: Path, tokens: Tensor) -> Tensor | None:
        """Get the log probabilities from the engine's probe program, or None if it has none.

        The probe needs the GPUs, so the server must not be running.
        """
        if not (probe := SERVERS[self.name].probe):
            return None
        command = self._command(probe(self._launch(folder), tokens.tolist()))
        self._free_gpus()
        return _as_tensor(run_probe(command, self.out / f"{self.name}-probe.log"), tokens)

    def score_unrounded(
        self, running: RunningServer, folder: Path, tokens: Tensor
    ) -> Tensor | None:
        """Turn activation quantization off and score again. Only an emulation can do that."""
        if not self.emulated:
            return None
        running.post(*STOP_ROUNDING[self.name])
        return self.score(running, folder, tokens)

    def draft_scores(self, running: RunningServer) -> Tensor | None:
        """Return the draft's log probabilities of the prompts so far. Only an emulation can."""
        if not self.emulated:
            return None
        return torch.tensor(running.post(*DRAFT_SCORES[self.name])["results"][0])

    def score_original(self, source: Path, tokens: Tensor) -> Tensor:
        """Return the engine's log probabilities on the unquantized source."""
        unquantized = replace(self.for_original(), adapters=())
        if (scores := unquantized.probe(source, tokens)) is None:
            with unquantized.serving(source, "-unquantized") as running:
                scores = unquantized.score(running, source, tokens)
        if scores is None:
            raise EngineFailure("it gives no log probabilities", "")
        return scores

    def _free_gpus(self) -> None:
        """An engine takes a fixed share of a GPU's memory, and won't start if less is free."""
        self.unload()
        release_cached_memory()

    def _launch(self, folder: Path) -> Launch:
        # An emulation has one rank and no mistral-common, which it doesn't need to score token ids.
        options = self.with_options(tp=1).options if self.emulated else self.options
        tekken = relies_on_tekken(folder) and not self.emulated
        adapters = [ServedAdapter(x.name, str(x.folder.absolute()), x.rank) for x in self.adapters]
        checkpoint = str(folder.absolute())
        return Launch(checkpoint, options, read_config(folder), tekken, self.text_only, adapters)

    def _command(self, words: list[str]) -> list[str]:
        variables = QUIET | SERVERS[self.name].variables
        if self.emulated:
            variables |= EMULATION | {"QUANT_PIPELINE_EMULATED_CONTEXT": str(self.context)}
        elif self.devices[0] == "cpu":
            variables |= {"CUDA_VISIBLE_DEVICES": ""}
        else:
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
