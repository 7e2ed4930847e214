"""Where each engine is installed, and what a load test's result depends on."""

import importlib.metadata
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from packaging.version import Version

from quant_pipeline import rules
from quant_pipeline.devices.memory import device_memory
from quant_pipeline.engines.doubts import LOAD_TEST_IT
from quant_pipeline.engines.engine import SERVERS, Engine, parse_engine
from quant_pipeline.errors import Refusal
from quant_pipeline.findings import Finding
from quant_pipeline.fs.digests import value_digest
from quant_pipeline.loadtest.embedded.capacity import embedded_engine_holds
from quant_pipeline.loadtest.runner import start_timeout
from quant_pipeline.request import Options

PRINT_VERSION = "import importlib.metadata as m, sys; print('version:', m.version(sys.argv[1]))"
# Long enough for a container runtime to pull an engine's image.
VERSION_TIMEOUT_SECONDS = 1800


@dataclass(frozen=True)
class Launcher:
    """How to reach an engine's programs: a Python environment, or words to put before them."""

    environment: Path | None = None
    prefix: tuple[str, ...] = ()

    def command(self, words: Sequence[str], variables: Mapping[str, str]) -> list[str]:
        """Variables go through `env`, so that they also reach into a container."""
        if self.environment is not None:
            # Engines compile kernels with programs of their own environment, such as ninja.
            path = f"{self.environment / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
            variables = {**variables, "PATH": path}
        return [*self.prefix, "env", *(f"{k}={v}" for k, v in variables.items()), *words]


Launchers = Mapping[str, Launcher]


def launcher_variable(engine: str) -> str:
    return f"QUANT_PIPELINE_ENGINE_{engine.upper()}"


def parse_launcher(engine: str, text: str) -> Launcher:
    """Read an environment's folder (or its interpreter), or else a command prefix."""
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


class Runners(NamedTuple):
    """What will run an engine's checkpoint here. With neither, its verdict is `contract`."""

    embedded: bool
    server: Launcher | None


def runners_for(
    engine: Engine | str, options: Options, launchers: Launchers, source_bytes: int | None = None
) -> Runners:
    """A model whose size isn't known yet is taken to fit the embedded engine."""
    name = parse_engine(engine).name
    embedded = name == "transformers" and (
        source_bytes is None or embedded_engine_holds(source_bytes, options.device)
    )
    return Runners(embedded, launcher_for(name, options, launchers))


def launcher_for(engine: str, options: Options, launchers: Launchers) -> Launcher | None:
    """`transformers serve` needs no set-up, so it gives load figures where it is the only engine.

    Beside another, its one request at a time would be held to limits that are meant for that one.
    """
    if options.rotate and not SERVERS[engine].applies_rotations:
        return None
    alone = len(options.engine) == 1
    if engine == "transformers" and alone and wants_load_figures(options):
        return launchers.get(engine, Launcher(environment=Path(sys.prefix)))
    return launchers.get(engine)


def wants_load_figures(options: Options) -> bool:
    return options.compare_original or _has_load_limits(options)


def _has_load_limits(options: Options) -> bool:
    limits = (options.max_first_token_ms, options.max_token_ms, options.min_tokens_per_second)
    return any(limit is not None for limit in limits)


def how_to_run(engine: Engine | str) -> str:
    engine = parse_engine(engine)
    name, version = engine.name, engine.version
    if name == "transformers":
        return "Use a device with the memory to hold the whole model, or name another engine."
    needed = f"{name} (`make engine-{name}` makes one)"
    if version:
        needed = f"{SERVERS[name].package}=={version}"
    return (
        f"Set {launcher_variable(name)} to an environment that has {needed}, "
        "or to a `docker run` prefix, and run again."
    )


def installed_version(engine: str, launcher: Launcher) -> str:
    package = SERVERS[engine].package
    fix = f"Install it there, or change {launcher_variable(engine)}."
    try:
        done = subprocess.run(
            launcher.command(["python3", "-c", PRINT_VERSION, package], {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=VERSION_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise Refusal(f"The launcher for {engine} did not answer.", fix) from None
    for line in done.stdout.splitlines():  # Containers print banners first.
        if line.startswith("version: "):
            return line.removeprefix("version: ").strip()
    said = done.stderr.strip().rpartition("\n")[2]
    raise Refusal(f"The launcher for {engine} finds no {package}: {said}", fix)


def engine_identity(options: Options, launchers: Launchers) -> dict[str, Any]:
    """All that a load test depends on beside its inputs' keys and the device.

    Refuses a launcher that doesn't work and limits that nothing would measure, so call it
    before any work too. The launchers' own text stays out: a prefix may hold a token.
    """
    servers = {}
    for engine in map(parse_engine, options.engine):
        embedded, launcher = runners_for(engine, options, launchers)
        if launcher is not None:
            servers[engine.name] = installed_version(engine.name, launcher)
            _refuse_other_version(engine, servers[engine.name])
        elif options.require_ran and not embedded:
            raise Refusal(
                f"{engine.name} has to run, and is not configured.",
                f"{how_to_run(engine)} Or settle for its rules: drop --require-ran, or give "
                "a watched model `accept_contract: true`.",
            )
        elif _has_load_limits(options) and not embedded:
            raise Refusal(
                f"{engine.name} is not configured, so the limits on speed can't be checked on it.",
                f"{how_to_run(engine)} Or drop the limits, or the engine.",
            )
    if wants_load_figures(options) and not servers:
        # With no other engine, it was a rotation that ruled `transformers serve` out.
        others = (one for one in map(parse_engine, options.engine) if one.name != "transformers")
        cause = "Load figures or limits are asked for, and no server is configured to give them."
        raise Refusal(cause, how_to_run(next(others, "vllm")))
    if servers and (not options.concurrency or min(options.concurrency) < 1):
        raise Refusal("--concurrency needs levels of 1 or more.", "Give them as in 1,4,16.")
    settings = {"engine", "max_kl", "require_ran", "tp", "gpu"}
    if servers:
        start_timeout()  # Refuses a mistyped one.
        settings |= {"concurrency", "compare_original", "min_tokens_per_second"}
        settings |= {"max_first_token_ms", "max_token_ms"}
    loaders = ("torch", "transformers", "compressed-tensors")
    return {
        "settings": {name: getattr(options, name) for name in sorted(settings)},
        "servers": servers,
        "embedded": {package: importlib.metadata.version(package) for package in loaders},
        # Decides whether the embedded engine holds the model.
        "memory_gib": round(device_memory("cpu").total / 2**30),
    }


def _refuse_other_version(engine: Engine, installed: str) -> None:
    """A pass on one release must not vouch for a checkpoint that was written for another."""
    found = parse_engine(f"{engine.name}@{Version(installed).public}")
    if engine.version not in (None, found.version) or found.contract is not engine.contract:
        raise Refusal(
            f"The checkpoint would be written for {engine.name} "
            f"{engine.version or engine.contract.version}, but {found.version} is installed.",
            f"Use --engine {found}, or change {launcher_variable(engine.name)}.",
        )


def other_release_ran(engine: Engine) -> Iterator[Finding]:
    """A server of another release is refused, but the embedded engine is the one installed."""
    if engine.name == "transformers" and engine.version:
        installed = importlib.metadata.version("transformers")
        if Version(engine.version) != Version(installed):
            message = f"The embedded engine is transformers {installed}, so {engine} is untested."
            yield rules.ENGINE_FORMAT.unchecked(str(engine), message, LOAD_TEST_IT)


def serve_command(engine: str, checkpoint: str, options: Options) -> str:
    """What a user types to serve the checkpoint. Empty where no server would run it rightly."""
    server = SERVERS[engine]
    if options.rotate and not server.applies_rotations:
        return ""
    if not checkpoint.startswith("s3://"):
        return shlex.join(server.serve(checkpoint, options))
    # The servers read only local folders.
    copy = f"./checkpoint-{value_digest(checkpoint)[:8]}"
    fetch = ["aws", "s3", "sync", checkpoint, copy]
    return f"{shlex.join(fetch)} && {shlex.join(server.serve(copy, options))}"
