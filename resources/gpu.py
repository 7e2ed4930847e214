"""GPUs, as assets are given them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self, TypeVar

import dagster as dg
from pydantic import Field

from quant_pipeline.devices.attempts import retry_smaller
from quant_pipeline.devices.gpus import lease_devices
from quant_pipeline.resources.liveness import showing_life

T = TypeVar("T")

# A pool only counts the steps that run at once. A lease gives each its devices.
POOL = "gpu"


class GpuResource(dg.ConfigurableResource):
    """Lends a step its GPUs, or the CPU where there are none."""

    wait_seconds: float = Field(default=6 * 3600, description="How long to wait for free GPUs.")

    @contextmanager
    def yield_for_execution(self, context: dg.InitResourceContext) -> Iterator[Self]:
        """A run sets up its resources before it asks for a slot, so this covers its wait too."""
        assert context.instance and context.run
        with showing_life(context.instance, context.run.run_id):
            yield self

    def run(
        self, work: Callable[[list[str]], T], device: str, count: int = 1, memory: int = 0
    ) -> T:
        """Run `work` on `count` leased devices, with smaller batches if memory runs out."""
        with lease_devices(device, count, memory, self.wait_seconds) as devices:
            return retry_smaller(lambda: work(devices))
