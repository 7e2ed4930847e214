"""Create a virtual environment in which an engine's official wheel runs on a CPU."""

import site
import subprocess
import sys
import sysconfig
from pathlib import Path

from filelock import FileLock

from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.serving.cpu_engines import CpuEngine


def install(engine: CpuEngine, folder: Path) -> None:
    """Install an engine and its plugin. Running this again repairs or updates the environment."""
    if sys.platform != "linux":
        raise Refusal(
            f"{engine.engine}'s wheel is built for Linux alone.",
            "Use a Linux machine or container.",
        )
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    # Refuse environments that we didn't create, where the plugin would take an engine off its GPU.
    pth_file = packages / "quant-pipeline.pth"
    if folder.exists() and not pth_file.exists() and (folder.is_file() or any(folder.iterdir())):
        raise Refusal(
            f"{folder} is not empty, and is not an environment that this command made.",
            "Name a new or an empty folder.",
        )
    others = set(packages.glob("quant_pipeline_*.dist-info")) - {_record(engine, packages)}
    if others:
        raise Refusal(
            f"{folder} holds another engine, whose packages conflict with those of {engine.name}.",
            "Name a new or an empty folder.",
        )
    try:
        packages.mkdir(parents=True, exist_ok=True)
        # Share our own site-packages with the environment, so that torch isn't installed twice.
        pth_file.write_text("".join(f"{path}\n" for path in sys.path if _holds_packages(path)))
    except OSError as error:
        raise Refusal(
            f"{folder} can't be written: {error.strerror}.", "Name another folder."
        ) from None
    with FileLock(folder / "install.lock"):
        _run(sys.executable, "-m", "venv", str(folder))
        pip = (str(folder / "bin" / "python"), "-m", "pip", "install", "--quiet", "--no-deps")
        _run(*pip, "--requirement", str(engine.requirements))
        _register(engine, packages)


def _holds_packages(path: str) -> bool:
    return path in (*site.getsitepackages(), site.getusersitepackages())


def _record(engine: CpuEngine, packages: Path) -> Path:
    return packages / f"{engine.distribution.replace('-', '_')}-1.dist-info"


def _register(engine: CpuEngine, packages: Path) -> None:
    """Register the plugin by symlink, so that it always matches the installed quant-pipeline."""
    (packages / "quant_pipeline").unlink(missing_ok=True)
    (packages / "quant_pipeline").symlink_to(Path(__file__).parents[1])
    record = _record(engine, packages)
    record.mkdir(exist_ok=True)
    (record / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: {engine.distribution}\nVersion: 1\n"
    )
    (record / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\ntorch_cpu = {engine.module}:{function}\n\n"
            for group, function in engine.entry_points.items()
        )
    )
    if engine.startup:
        line = f"import {engine.module} as plugin; plugin.{engine.startup}()\n"
        (packages / f"{engine.distribution}.pth").write_text(line)


def _run(*command: str) -> None:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        last_lines = (result.stderr.strip() or result.stdout.strip()).splitlines()[-3:]
        raise Unavailable(
            f"`python -m {command[2]}` failed: {' '.join(last_lines)}",
            "Check the network, pip's index and the free disk, and run this again.",
        )
