"""The store, hub, devices and engines that the stages use. Dagster's resources provide them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, TypeVar

from quant_pipeline.checkpoint.files import implied_dtype
from quant_pipeline.devices.gpus import device_names
from quant_pipeline.errors import SourceChanged
from quant_pipeline.fs.digests import value_digest
from quant_pipeline.fs.files import remove
from quant_pipeline.hub.fetch import ModelRef
from quant_pipeline.hub.pinned import unchanged
from quant_pipeline.process.progress import announce, transient_library_bars
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.serving.launcher import Launchers
from quant_pipeline.stages.keys import READS, Reads, declared_inputs
from quant_pipeline.store.artifacts import Artifact, Store
from quant_pipeline.store.chain import Chain
from quant_pipeline.watch.entries import Watchlist
from quant_pipeline.watch.watchlist import load_watchlist

T = TypeVar("T")


class Hub(Protocol):
    def resolve(self, text: str) -> ModelRef: ...
    def content_digest(self, ref: ModelRef) -> str: ...
    def fetch_config(self, ref: ModelRef) -> Path: ...
    def fetch_model(self, ref: ModelRef) -> Path: ...


class Gpus(Protocol):
    def lease(self, device: str, count: int = 1) -> AbstractContextManager[list[str]]: ...
    def run(
        self, work: Callable[[list[str]], T], device: str, count: int = 1, memory: int = 0
    ) -> T: ...


@dataclass(frozen=True)
class Services:
    store: Store
    hub: Hub
    gpus: Gpus
    launchers: Launchers

    @cached_property
    def watchlist(self) -> Watchlist:
        """The watch list as it was at the start of the run. The gates read it again at the end."""
        return load_watchlist()

    def build(
        self,
        chain: Chain,
        stage: str,
        identity: dict[str, Any],
        make: Callable[[Path], Outcome],
        resume: bool = False,
        redo: Callable[[Outcome], bool] | None = None,
        reads: Reads | None = None,
    ) -> Artifact:
        """Return the stage's stored artifact, calling `make` to build it only on a cache miss.

        The cache key covers `identity` and everything in `reads`, which defaults to the stage's row
        in `READS`. Unfinished work is kept under the same key, so resuming never mixes inputs.
        """
        identity = self.identity(chain, reads or READS[stage]) | identity

        def make_as_requested(out: Path) -> Outcome:
            from quant_pipeline.models.skeleton import trusting_remote_code

            trust = trusting_remote_code(chain.request.trust_remote_code)
            with trust, transient_library_bars(), self._from_pinned_source(chain, out):
                return make(out)

        return self.store.build(stage, identity, make_as_requested, resume, redo)

    def identity(self, chain: Chain, reads: Reads) -> dict[str, Any]:
        return declared_inputs(self.store, chain, reads, self.model_key(chain))

    def on_device(self, chain: Chain, work: Callable[[str], T], memory: int = 0) -> T:
        """Do `work` on a leased device. Fetch its inputs first, so no GPU waits for them."""
        return self._on_devices(chain, work, 1, memory)

    def on_ranks(self, chain: Chain, work: Callable[[str], T], memory: int = 0) -> T:
        """Do `work` with one rank on each of the request's devices, which are leased together."""
        return self._on_devices(chain, work, len(device_names(chain.request.device)), memory)

    def _on_devices(self, chain: Chain, work: Callable[[str], T], count: int, memory: int) -> T:
        trust = chain.request.trust_remote_code

        def run(devices: list[str]) -> T:
            from quant_pipeline.models.skeleton import trusting_remote_code

            # Check the source again, because it may have changed during a long wait for a device.
            with unchanged(chain.model, self.hub.resolve), trusting_remote_code(trust):
                if count == 1:
                    return work(devices[0])
                from quant_pipeline.runtime.rank_processes import run_on_ranks

                announce(chain.request.format, f"{count} ranks", f"on {', '.join(devices)}")
                return run_on_ranks(work, devices, trust)

        return self.gpus.run(run, chain.request.device, count, memory)

    def inputs(self, chain: Chain, *stages: str) -> list[Path]:
        """Return the local folders of the source model and then of these stages' artifacts."""
        folders = [chain.folder(self.store, stage) for stage in stages]
        return [self.hub.fetch_model(chain.model), *folders]

    def model_key(self, chain: Chain) -> str:
        """Return the source's part of a cache key: its files, and the dtype they are read in."""
        implied = implied_dtype(self.hub.fetch_config(chain.model))
        return value_digest([chain.content, implied]) if implied else chain.content

    @contextmanager
    def _from_pinned_source(self, chain: Chain, out: Path) -> Iterator[None]:
        """Discard the work in `out` if the source changed meanwhile, so it is never resumed."""
        try:
            with unchanged(chain.model, self.hub.resolve):
                yield
        except SourceChanged:
            remove(out)
            raise
