"""Select what runs each engine's checkpoint here, and tell users how to run or serve it."""

import importlib.metadata
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from packaging.version import Version
from rich.filesize import decimal

from quant_pipeline.checkpoint.adapter import RELEASED, read_adapters
from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.data.mistral import relies_on_tekken
from quant_pipeline.devices.memory import device_memory
from quant_pipeline.engines.doubts import LOAD_TEST_IT
from quant_pipeline.engines.engine import SERVERS, Engine, ignores_rotation, parse_engine
from quant_pipeline.engines.server import Launch, ServedAdapter
from quant_pipeline.errors import Refusal
from quant_pipeline.fs.digests import value_digest
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding
from quant_pipeline.schema.request import Options
from quant_pipeline.serving.cpu_engines import CPU_ENGINES
from quant_pipeline.serving.embedded.capacity import embedded_engine_holds
from quant_pipeline.serving.launcher import (
    Installation,
    Launcher,
    Launchers,
    find_installation,
    launcher_variable,
)
from quant_pipeline.serving.runner import start_timeout

# The emulation holds each weight both packed and dequantized, and runs three processes: vLLM's two
# and ours.
EMULATION_RATIO, EMULATION_BYTES = 1.75, 4 * 2**30
PLACEHOLDER = "CHECKPOINT"


class Runners(NamedTuple):
    """What will run an engine's checkpoint here. With neither, the verdict is `contract`."""

    embedded: bool
    server: Launcher | None


def runners_for(
    engine: Engine | str, options: Options, launchers: Launchers, source_bytes: int | None = None
) -> Runners:
    """Return the engine's runners. A model of unknown size is assumed to fit in memory."""
    name = parse_engine(engine).name
    embedded = name == "transformers" and (
        source_bytes is None or embedded_engine_holds(source_bytes, options.device)
    )
    return Runners(embedded, launcher_for(name, options, launchers))


def launcher_for(engine: str, options: Options, launchers: Launchers) -> Launcher | None:
    """Return the launcher of the engine's server, or None if no server should be started.

    `transformers serve` needs no set-up, so it is timed if transformers is the only engine. With
    another engine it is not, because it serves one request at a time and would fail the latency
    limits that are meant for that engine.
    """
    if ignores_rotation(engine, options):
        return None
    alone = len(options.engine) == 1
    if engine == "transformers" and alone and wants_load_figures(options):
        return launchers.get(engine, Launcher(environment=Path(sys.prefix)))
    return launchers.get(engine)


def installations(options: Options, launchers: Launchers) -> dict[str, Installation]:
    """Return the installation of each server that a load test would start, by engine."""
    names = (parse_engine(engine).name for engine in options.engine)
    selected = {name: launcher_for(name, options, launchers) for name in names}
    return {
        name: find_installation(name, launcher) for name, launcher in selected.items() if launcher
    }


def emulation_obstacle(installed: Installation, source_bytes: int) -> tuple[str, str] | None:
    """Return a cause and a fix if an engine without a GPU can't serve the model on this machine.

    Total memory decides, not free memory, so that other programs can't change a verdict.
    """
    if not installed.serves:
        return f"{installed.engine} finds no GPU to serve on.", "Use a machine that has a GPU."
    needed, total = EMULATION_RATIO * source_bytes + EMULATION_BYTES, device_memory("cpu").total
    if not installed.emulated or needed <= total:
        return None
    return (
        f"Emulating this model takes about {decimal(int(needed))} of memory, and this machine "
        f"has {decimal(total)}.",
        f"Use a machine with more memory, or {installed.engine} on a GPU.",
    )


def wants_load_figures(options: Options) -> bool:
    return options.compare_original or _has_load_limits(options)


def _has_load_limits(options: Options) -> bool:
    limits = (options.max_first_token_ms, options.max_token_ms, options.min_tokens_per_second)
    return any(limit is not None for limit in limits)


def how_to_run(engine: Engine | str, or_emulate: bool = False) -> str:
    """Return advice on setting up an engine that didn't run."""
    engine = parse_engine(engine)
    name, version = engine.name, engine.version
    if name == "transformers":
        return "Use a device with the memory to hold the whole model, or name another engine."
    emulated = or_emulate and name in CPU_ENGINES and engine.was_read
    needed = f"{name} (`make engine-{name}` makes one)"
    if version:
        needed = f"{SERVERS[name].package}=={version}"
    emulation = (
        f" Without a GPU, `quant-pipeline engine install {name}-cpu` makes one that emulates it."
    )
    return (
        f"Set {launcher_variable(name)} to an environment that has {needed}, "
        f"or to a `docker run` prefix, and run again.{emulation if emulated else ''}"
    )


def engine_identity(options: Options, launchers: Launchers) -> dict[str, Any]:
    """Return what the installed engines contribute to the cache key of a stage that runs them.

    This also refuses a broken launcher, and limits that no server would measure, so it should be
    called before any work starts. A launcher's text is only hashed, as it may contain a token.
    """
    installed = installations(options, launchers)
    servers = {
        name: installation.identity
        for name, installation in installed.items()
        if installation.is_real
    }
    for engine in map(parse_engine, options.engine):
        if engine.name in installed:
            refuse_other_version(engine, installed[engine.name].version)
        if engine.name in servers or runners_for(engine, options, launchers).embedded:
            continue
        state = "is not configured"
        if engine.name in installed:
            state = "is only emulated here" if installed[engine.name].serves else "has no GPU here"
        if options.require_ran:
            raise Refusal(
                f"{engine.name} has to run, and {state}.",
                f"{how_to_run(engine)} Or accept a weaker verdict: drop --require-ran, or give a "
                "watched model `accept_contract: true`.",
            )
        if _has_load_limits(options):
            raise Refusal(
                f"{engine.name} {state}, so the limits on speed can't be checked on it.",
                f"{how_to_run(engine)} Or drop the limits, or the engine.",
            )
    if wants_load_figures(options) and not servers:
        # If transformers is the only engine, a rotation ruled out `transformers serve`.
        others = (e for e in map(parse_engine, options.engine) if e.name != "transformers")
        cause = "Load figures or limits are asked for, and no server is configured to give them."
        cause += " An emulation is never timed." if installed else ""
        raise Refusal(cause, how_to_run(next(others, "vllm")))
    if installed and (not options.concurrency or min(options.concurrency) < 1):
        raise Refusal("--concurrency needs levels of 1 or more.", "Give them as in 1,4,16.")
    if installed:
        start_timeout()  # Refuses an invalid QUANT_PIPELINE_START_TIMEOUT early.
    return {
        "servers": servers,
        "emulated": {
            name: installation.identity
            for name, installation in installed.items()
            if not installation.is_real
        },
        # Total memory decides whether the embedded engine or an emulation can hold the model.
        "memory_gib": round(device_memory("cpu").total / 2**30),
    }


def refuse_other_version(engine: Engine, installed: str) -> None:
    """Refuse an installed engine whose version is not the one that the checkpoint targets."""
    found = parse_engine(f"{engine.name}@{Version(installed).public}")
    if engine.version not in (None, found.version) or found.contract is not engine.contract:
        raise Refusal(
            f"The checkpoint is meant for {engine.name} "
            f"{engine.version or engine.contract.version}, but {found.version} is installed.",
            f"Use --engine {found}, or change {launcher_variable(engine.name)}.",
        )


def other_release_ran(engine: Engine) -> Iterator[Finding]:
    """Report that the embedded engine is not the version of transformers that was requested.

    For a server, such a mismatch is refused instead.
    """
    if engine.name == "transformers" and engine.version:
        installed = importlib.metadata.version("transformers")
        if Version(engine.version) != Version(installed):
            message = f"The embedded engine is transformers {installed}, so {engine} is untested."
            yield rules.ENGINE_FORMAT.unchecked(str(engine), message, LOAD_TEST_IT)


def serve_command(engine: str, folder: Path, options: Options) -> str:
    """Return the command that serves the export in `folder`, with CHECKPOINT in place of its path.

    It is empty if the engine's server would ignore the checkpoint's rotation.
    """
    if ignores_rotation(engine, options):
        return ""
    # A folded release holds its own, converted adapters.
    adapters = [
        ServedAdapter(
            x.name, f"{PLACEHOLDER}/{RELEASED}/{x.name}" if options.fold else str(x.folder), x.rank
        )
        for x in read_adapters(options.adapter)
    ]
    config, tekken = read_config(folder), relies_on_tekken(folder)
    launch = Launch(PLACEHOLDER, options, config, tekken, adapters=adapters)
    return shlex.join(SERVERS[engine].serve(launch))


def with_checkpoint(command: str, checkpoint: str) -> str:
    """Put a checkpoint's path or s3:// URL into a command from `serve_command`."""
    if not (command and checkpoint.startswith("s3://")):
        return command.replace(PLACEHOLDER, shlex.quote(checkpoint))
    # The servers read only local folders.
    copy = f"./checkpoint-{value_digest(checkpoint)[:8]}"
    fetch = shlex.join(["aws", "s3", "sync", checkpoint, copy])
    return f"{fetch} && {with_checkpoint(command, copy)}"
