"""Where the serving engines are installed on this worker."""

from dagster import ConfigurableResource
from pydantic import Field

from quant_pipeline.serving.launcher import (
    Launcher,
    configured_launchers,
)


class EnginesResource(ConfigurableResource):  # type: ignore[type-arg]
    """Finds each serving engine. Their dependencies conflict, so each has its own environment."""

    environments: dict[str, str] = Field(
        default={},
        description=(
            "By engine name: a Python environment's folder, or a command prefix such as "
            "`docker run ... IMAGE`. Defaults to the variable QUANT_PIPELINE_ENGINE_<NAME>."
        ),
    )

    def launchers(self) -> dict[str, Launcher]:
        return configured_launchers(self.environments)
