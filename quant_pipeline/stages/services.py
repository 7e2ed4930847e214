"""What the stages need from the world. The Dagster resources provide it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from quant_pipeline.findings import Outcome
from quant_pipeline.hub.fetch import ModelRef
from quant_pipeline.loadtest.launch import Launchers
from quant_pipeline.progress import transient_library_bars
from quant_pipeline.stages.chain import Chain
from quant_pipeline.store.artifacts import Artifact, Store


class Hub(Protocol):
    def resolve(self, text: str) -> ModelRef: ...
    def content_digest(self, ref: ModelRef) -> str: ...
    def fetch_config(self, ref: ModelRef) -> Path: ...
    def fetch_model(self, ref: ModelRef) -> Path: ...


class Gpus(Protocol):
    def run(
        self, work: Callable[[list[str]], Outcome], device: str, count: int = 1, memory: int = 0
    ) -> Outcome: ...


@dataclass(frozen=True)
class Services:
    store: Store
    hub: Hub
    gpus: Gpus
    launchers: Launchers

    def build(
        self,
        chain: Chain,
        stage: str,
        identity: dict[str, Any],
        make: Callable[[Path], Outcome],
        resume: bool = False,
        retry_failed: bool = False,
    ) -> Artifact:
        """The stored artifact with this identity. `make` runs only if there is none."""

        def make_as_requested(out: Path) -> Outcome:
            from quant_pipeline.models.skeleton import trusting_remote_code

            with trusting_remote_code(chain.request.trust_remote_code), transient_library_bars():
                return make(out)

        return self.store.build(stage, identity, make_as_requested, resume, retry_failed)

    def on_device(self, chain: Chain, work: Callable[[str], Outcome], memory: int = 0) -> Outcome:
        """Do `work` on a leased device. Fetch its inputs first: a download needs no GPU."""
        return self.gpus.run(lambda devices: work(devices[0]), chain.request.device, memory=memory)

    def inputs(self, chain: Chain, *stages: str) -> list[Path]:
        """The local folders of the source model, and then of these stages' artifacts."""
        folders = [chain.folder(self.store, stage) for stage in stages]
        return [self.hub.fetch_model(chain.model), *folders]
