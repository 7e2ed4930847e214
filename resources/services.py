"""Bundles the resources into the `Services` that the stages take."""

from quant_pipeline.resources.engines import EnginesResource
from quant_pipeline.resources.gpu import GpuResource
from quant_pipeline.resources.hub import HubResource
from quant_pipeline.resources.store import StoreResource
from quant_pipeline.stages.services import Services


def local_services(store: str | None = None) -> Services:
    """Return services with default settings, for calling a stage outside a Dagster run."""
    launchers = EnginesResource().launchers()
    return Services(StoreResource().open(store), HubResource(), GpuResource(), launchers)
