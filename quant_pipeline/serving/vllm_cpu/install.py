"""Create a virtual environment in which `vllm serve` runs on a CPU through this plugin."""

import site
import subprocess
import sys
import sysconfig
from pathlib import Path

from filelock import FileLock

from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.serving.vllm_cpu import DISTRIBUTION

PLUGIN = Path(__file__).parent
ENTRY_POINTS = """\
[vllm.platform_plugins]
torch_cpu = quant_pipeline.serving.vllm_cpu:choose_platform

[vllm.general_plugins]
torch_cpu = quant_pipeline.serving.vllm_cpu:replace_kernels
"""


def install(folder: Path) -> None:
    """Install vLLM and the plugin. Running this again repairs or updates the environment."""
    if sys.platform != "linux":
        raise Refusal("vLLM's wheel is built for Linux alone.", "Use a Linux machine or container.")
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    # Refuse environments that we didn't create, where the plugin would take vLLM off its GPU.
    pth_file = packages / "quant-pipeline.pth"
    if folder.exists() and not pth_file.exists() and (folder.is_file() or any(folder.iterdir())):
        raise Refusal(
            f"{folder} is not empty, and is not an environment that this command made.",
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
        _run(*pip, "--requirement", str(PLUGIN / "requirements.txt"))
        _register(packages)


def _holds_packages(path: str) -> bool:
    return path in (*site.getsitepackages(), site.getusersitepackages())


def _register(packages: Path) -> None:
    """Register the plugin by symlink, so that it always matches the installed quant-pipeline."""
    (packages / "quant_pipeline").unlink(missing_ok=True)
    (packages / "quant_pipeline").symlink_to(PLUGIN.parents[1])
    record = packages / f"{DISTRIBUTION.replace('-', '_')}-1.dist-info"
    record.mkdir(exist_ok=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {DISTRIBUTION}\nVersion: 1\n")
    (record / "entry_points.txt").write_text(ENTRY_POINTS)


def _run(*command: str) -> None:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        last_lines = (result.stderr.strip() or result.stdout.strip()).splitlines()[-3:]
        raise Unavailable(
            f"`python -m {command[2]}` failed: {' '.join(last_lines)}",
            "Check the network, pip's index and the free disk, and run this again.",
        )
