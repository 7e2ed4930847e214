"""The bundle's report: what passed, and measured time and memory beside the estimator's."""

import platform
from dataclasses import dataclass
from typing import Any

import torch

# The parts of `plan`'s estimate that each asset covers.
ASSETS = {
    "calibration_dataset": ("start", "text"),
    "calibrated_model": ("calibration",),
    "exported_checkpoint": ("export",),
    "engine_load_test": ("load test",),
}


@dataclass(frozen=True)
class Check:
    name: str
    status: str
    seconds: float
    detail: str


@dataclass(frozen=True)
class WholeRun:
    name: str
    # The JSON that `plan` and `run` printed.
    plan: dict[str, Any]
    result: dict[str, Any]
    seconds: float
    peak_bytes: int

    def rows(self) -> list[tuple[str, ...]]:
        estimated, measured = self.plan.get("stage_seconds", {}), self.result["seconds"]
        figures = [
            (f"`{asset}`, s", measured[asset], sum(estimated.get(part, 0) for part in parts))
            for asset, parts in ASSETS.items()
        ]
        figures.append(("The whole run, s", self.seconds, self.plan["seconds"] or 0))
        figures.append(
            ("Peak memory, GB", self.peak_bytes / 1e9, (self.plan["memory_bytes"] or 0) / 1e9)
        )
        return [(self.name, what, f"{real:.1f}", f"{guess:.1f}") for what, real, guess in figures]


def table(header: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(c.replace("|", r"\|") for c in line) + " |" for line in lines
    )


def render(device: str, checks: list[Check], runs: list[WholeRun], layers: str) -> str:
    where = "the CPU, and no GPU" if device == "cpu" else torch.cuda.get_device_name(device)
    statuses = [(c.name, c.status, f"{c.seconds:.0f}", c.detail[:300]) for c in checks]
    figures = [row for run in runs for row in run.rows()]
    parts = [
        f"# quant-pipeline on {where}",
        f"Python {platform.python_version()}, torch {torch.__version__}.",
        table(("Check", "Result", "Seconds", "Detail"), statuses),
        "## Whole runs",
        "Only the measured memory includes the embedded engine and torch's cache.",
        table(("Model", "Figure", "Measured", "Estimated"), figures),
        "## Agreement with the CPU, and single layers",
        f"```\n{layers.strip()}\n```",
    ]
    return "\n\n".join(parts) + "\n"
