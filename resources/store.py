"""The resource that opens the artifact store."""

import dagster as dg
from pydantic import Field

from quant_pipeline.store.artifacts import Store


class StoreResource(dg.ConfigurableResource):
    """Where artifacts and published pointers are kept."""

    url: str | None = Field(
        default=None,
        description="A folder or an s3:// URL. By default QUANT_PIPELINE_STORE, "
        "or else a folder in QUANT_PIPELINE_HOME.",
    )

    def open(self, url: str | None = None) -> Store:
        return Store(url or self.url)
