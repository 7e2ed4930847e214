"""The engines whose official wheels run on a CPU through a plugin of this project."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class CpuEngine:
    engine: str
    megabytes: int
    # The plugin's entry points, by group. Each is an attribute of the plugin's package.
    entry_points: dict[str, str]
    # A function of the plugin's package that runs whenever the environment's Python starts.
    startup: str = ""
    # Whether its model code computes on a CPU what it does on a GPU. SGLang's has many branches by
    # device, so a model that it gets wrong even unquantized may be wrong only here.
    proves_deviations: bool = True

    @property
    def name(self) -> str:
        return f"{self.engine}-cpu"

    @property
    def distribution(self) -> str:
        """The distribution whose presence marks an environment as emulated."""
        return f"quant-pipeline-{self.name}"

    @property
    def module(self) -> str:
        return f"{__package__}.{self.engine}_cpu"

    @property
    def requirements(self) -> Path:
        return Path(__file__).with_name(f"{self.engine}_cpu") / "requirements.txt"


CPU_ENGINES = {
    "vllm": CpuEngine(
        "vllm",
        megabytes=600,
        entry_points={
            "vllm.platform_plugins": "choose_platform",
            "vllm.general_plugins": "replace_kernels",
        },
    ),
    "sglang": CpuEngine(
        "sglang",
        megabytes=250,
        entry_points={"sglang.srt.platforms": "choose_platform"},
        startup="await_sglang",
        proves_deviations=False,
    ),
}
