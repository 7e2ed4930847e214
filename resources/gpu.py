"""The resource that leases GPUs to a step."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Self, TypeVar

import dagster as dg
from pydantic import Field

from quant_pipeline.devices.attempts import retry_smaller
from quant_pipeline.devices.current import make_current
from quant_pipeline.devices.gpus import lease_devices
from quant_pipeline.resources.dagster_private import pool_slot
from quant_pipeline.resources.liveness import heartbeat

T = TypeVar("T")

# Dagster's pool only limits how many steps run at once. A lease assigns each step its devices.
POOL = "gpu"


class GpuResource(dg.ConfigurableResource):
    """Lends a step its GPUs, or the CPU where there are none."""

    wait_seconds: float = Field(default=6 * 3600, description="How long to wait for free GPUs.")

    @contextmanager
    def yield_for_execution(self, context: dg.InitResourceContext) -> Iterator[Self]:
        """Keep the run's heartbeat going while the resource is in use.

        A run sets up its resources before it claims a pool slot, so this covers the wait too.
        """
        assert context.instance and context.run
        with heartbeat(context.instance, context.run.run_id):
            yield self

    def lease(
        self, device: str, count: int = 1, memory: int = 0
    ) -> AbstractContextManager[list[str]]:
        return lease_devices(device, count, memory, self.wait_seconds)

    def run(
        self, work: Callable[[list[str]], T], device: str, count: int = 1, memory: int = 0
    ) -> T:
        """Run `work` on `count` leased devices, with smaller batches if memory runs out."""
        with self.lease(device, count, memory) as devices:
            make_current(devices[0])
            return retry_smaller(lambda: work(devices))


@dataclass(frozen=True)
class PooledGpus:
    """Holds a slot in the pool for just as long as a step uses its devices.

    The work must take no artifact's lock, whose holder may be waiting for the slot.
    """

    context: dg.AssetExecutionContext

    @contextmanager
    def lease(self, device: str, count: int = 1) -> Iterator[list[str]]:
        gpus: GpuResource = self.context.resources.gpu
        with pool_slot(self.context, POOL), gpus.lease(device, count) as devices:
            yield devices

    def run(
        self, work: Callable[[list[str]], T], device: str, count: int = 1, memory: int = 0
    ) -> T:
        gpus: GpuResource = self.context.resources.gpu
        with pool_slot(self.context, POOL):
            return gpus.run(work, device, count, memory)
