"""Where the serving engines are installed on this worker."""

import os

from dagster import ConfigurableResource
from pydantic import Field

from quant_pipeline.engines.engine import SERVERS
from quant_pipeline.loadtest.launch import Launcher, launcher_variable, parse_launcher


class EnginesResource(ConfigurableResource):  # type: ignore[type-arg]
    """The engines' dependencies clash, so each is reached in an environment of its own."""

    environments: dict[str, str] = Field(
        default={},
        description=(
            "By engine name: a Python environment's folder, or a command prefix such as "
            "`docker run ... IMAGE`. Defaults to the variable QUANT_PIPELINE_ENGINE_<NAME>."
        ),
    )

    def launchers(self) -> dict[str, Launcher]:
        settings = {name: os.environ.get(launcher_variable(name), "") for name in SERVERS}
        settings |= self.environments
        return {name: parse_launcher(name, text) for name, text in settings.items() if text.strip()}
