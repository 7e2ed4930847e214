"""Read where each engine is installed, and find out which version is there."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from quant_pipeline.devices.gpus import gpu_name
from quant_pipeline.engines.engine import SERVERS
from quant_pipeline.errors import Refusal
from quant_pipeline.fs.digests import value_digest
from quant_pipeline.schema.facts import Evidence
from quant_pipeline.serving.cpu_engines import CPU_ENGINES

# Runs in the engine's environment. Its arguments are the engine's package, and the distribution
# and module of its CPU plugin, if it has one.
DESCRIBE_ENVIRONMENT = """
import glob, importlib.metadata as m, sys
package, *plugin = sys.argv[1:]
print('packages:', *sorted(
    name.rpartition('/')[2]
    for folder in sys.path if folder for name in glob.glob(glob.escape(folder) + '/*.dist-info')
))
plugins = list(m.distributions(name=plugin[0])) if plugin else []
for found in plugins:
    module = plugin[1]
    is_linked = found.locate_file(module.replace('.', '/')).is_dir()
    if not is_linked or any(entry.module != module for entry in found.entry_points):
        print('outdated plugin:', sys.prefix)
print('gpu:', bool(glob.glob('/dev/nvidia[0-9]*') + glob.glob('/dev/dxg')))
print('version:', m.version(package), bool(plugins))
"""
# A server inherits the variables with these prefixes, which select its kernels and attention
# backend. So they are part of the cache key.
ENGINE_VARIABLES = ("VLLM_", "SGLANG_", "SGL_", "TRTLLM_", "TLLM_", "FLASHINFER_")
# Long enough for a container runtime to pull an engine's image.
VERSION_TIMEOUT_SECONDS = 1800
OWN_KERNELS, EMULATED_KERNELS = "its own", "torch in place of its GPU kernels"


@dataclass(frozen=True)
class Launcher:
    """How to run an engine's programs: in a Python environment, or after a command prefix."""

    environment: Path | None = None
    prefix: tuple[str, ...] = ()

    def command(self, words: Sequence[str], variables: Mapping[str, str]) -> list[str]:
        """Build the full command. Variables are set by `env`, so they reach into a container."""
        if self.environment is not None:
            # Engines compile kernels with programs of their own environment, such as ninja.
            path = f"{self.environment / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
            variables = {**variables, "PATH": path}
        return [*self.prefix, "env", *(f"{k}={v}" for k, v in variables.items()), *words]


Launchers = Mapping[str, Launcher]


def launcher_variable(engine: str) -> str:
    return f"QUANT_PIPELINE_ENGINE_{engine.upper()}"


def parse_launcher(engine: str, text: str) -> Launcher:
    """Parse a launcher: a Python environment's folder or interpreter, or a command prefix."""
    fix = (
        f"Set {launcher_variable(engine)} to the folder of a Python environment that has "
        f"{engine}, or to a command prefix such as `docker run ... IMAGE`."
    )
    path = Path(text.strip()).expanduser().absolute()
    if path.parent.name == "bin" and path.name.startswith("python"):
        path = path.parent.parent
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a prefix too long for a name)
        if not (path / "bin" / "python3").exists():
            raise Refusal(f"{path} is not a Python environment: it has no bin/python3.", fix)
        return Launcher(environment=path)
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise Refusal(f"The command prefix for {engine} can't be read: {error}.", fix) from None
    if not words or shutil.which(words[0]) is None:
        raise Refusal(f"The launcher for {engine} names neither a folder nor a program.", fix)
    return Launcher(prefix=tuple(words))


def configured_launchers(settings: Mapping[str, str]) -> dict[str, Launcher]:
    """Return each engine's launcher, from `settings` or else from its environment variable."""
    named = {name: os.environ.get(launcher_variable(name), "") for name in SERVERS} | {**settings}
    return {name: parse_launcher(name, text) for name, text in named.items() if text.strip()}


@dataclass(frozen=True)
class Installation:
    """An engine as it was found behind a launcher."""

    engine: str
    launcher: Launcher
    version: str
    # Whether it has the plugin that lets the engine run on a CPU.
    emulated: bool = False
    # A digest of the installed packages, the launcher's prefix and the engine's environment
    # variables. Only the digest is kept, because the last two may contain secrets.
    setup: str = ""
    # Whether its server can start. If not, only its loader probe runs.
    serves: bool = True

    @property
    def is_real(self) -> bool:
        """Whether it serves with its own kernels, and so can reach the verdict `ran`."""
        return self.serves and not self.emulated

    @property
    def serves_twins(self) -> bool:
        """Whether the rehearsal and `check --deep` start its server. Torch runs any shape."""
        return self.serves and (self.emulated or SERVERS[self.engine].serves_twins)

    @property
    def has_loader_probe(self) -> bool:
        """Whether its loader can run on the CPU, for which an engine with a plugin needs that."""
        needs_plugin = self.engine in CPU_ENGINES
        return bool(SERVERS[self.engine].loader) and (self.emulated or not needs_plugin)

    @property
    def identity(self) -> list[str]:
        """What this installation contributes to the cache key of a stage that starts it."""
        return [self.version, self.setup, *["loader only"] * (not self.serves)]

    def evidence(self, device: str) -> Evidence:
        if self.emulated:
            return {"release": self.version, "device": "cpu", "kernels": EMULATED_KERNELS}
        # Servers use the machine's GPU even with `--device cpu`, except `transformers serve`.
        used_device = "auto" if device == "cpu" and self.engine != "transformers" else device
        return own_evidence(self.version, used_device)


def own_evidence(release: str, device: str) -> Evidence:
    """Return the evidence for an engine that ran with its own kernels."""
    return {"release": release, "device": gpu_name(device) or "cpu", "kernels": OWN_KERNELS}


def find_installation(engine: str, launcher: Launcher) -> Installation:
    """Run Python behind the launcher to read the engine's version, refusing if that fails."""
    package = SERVERS[engine].package
    fix = f"Install it there, or change {launcher_variable(engine)}."
    plugin = CPU_ENGINES.get(engine)
    arguments = [package, *((plugin.distribution, plugin.module) if plugin else ())]
    try:
        result = subprocess.run(
            launcher.command(["python3", "-c", DESCRIBE_ENVIRONMENT, *arguments], {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=VERSION_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise Refusal(f"The launcher for {engine} did not answer.", fix) from None
    lines = result.stdout.splitlines()
    packages = [line for line in lines if line.startswith("packages:")]
    variables = {
        name: text for name, text in os.environ.items() if name.startswith(ENGINE_VARIABLES)
    }
    setup = value_digest([packages, launcher.prefix, variables])
    for line in lines:  # Containers print banners first.
        if plugin and line.startswith("outdated plugin: "):
            folder = line.partition(": ")[2]
            raise Refusal(
                f"The {plugin.name} environment {folder} points to a plugin that has since moved, "
                "as happens when quant-pipeline is upgraded or reinstalled elsewhere.",
                f"Repair it with `quant-pipeline engine install {plugin.name} --into "
                f"{shlex.quote(folder)}`.",
            )
        if line.startswith("version: "):
            _, version, *has_plugin = line.split()
            installed = Installation(engine, launcher, version, has_plugin == ["True"], setup)
            lacks_gpu = "gpu: False" in lines and not installed.emulated
            return replace(installed, serves=not (lacks_gpu and installed.has_loader_probe))
    last_error = result.stderr.strip().rpartition("\n")[2]
    raise Refusal(f"The launcher for {engine} finds no {package}: {last_error}", fix)
