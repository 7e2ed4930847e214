"""GPUs, as assets are given them."""

from collections.abc import Callable
from typing import TypeVar

import dagster as dg
from pydantic import Field

from quant_pipeline.devices import lease_devices, retry_smaller

T = TypeVar("T")

# A pool only counts the steps that run at once. A lease gives each its devices.
POOL = "gpu"


class GpuResource(dg.ConfigurableResource):
    """Lends a step its GPUs, or the CPU where there are none."""

    wait_seconds: float = Field(default=6 * 3600, description="How long to wait for free GPUs.")

    def run(
        self, work: Callable[[list[str]], T], device: str, count: int = 1, memory: int = 0
    ) -> T:
        """Run `work` on `count` leased devices, with smaller batches if memory runs out."""
        with lease_devices(device, count, memory, self.wait_seconds) as devices:
            return retry_smaller(lambda: work(devices))
