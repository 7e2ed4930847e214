"""The gate that runs a team's own command on a checkpoint."""

import re
import subprocess
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from quant_pipeline.fs.digests import file_digest, value_digest
from quant_pipeline.process import watchdog
from quant_pipeline.schema import rules
from quant_pipeline.schema.findings import Finding, Outcome
from quant_pipeline.schema.request import Request
from quant_pipeline.store.artifacts import Artifact, Store
from quant_pipeline.watch.entries import Entry

# Holds a number of the devices that `--device` allows, and gives their names.
Lease = Callable[[str, int], AbstractContextManager[list[str]]]


class _Failed(Exception):
    """The command failed. Raising keeps that out of the cache, so the next run tries it again."""


def run_command_gate(
    store: Store, request: Request, checkpoint: Artifact, layout: str, entry: Entry, lease: Lease
) -> list[Finding]:
    """Run the entry's command on the checkpoint, unless the same command has already passed it."""

    def make(_: Path) -> Outcome:
        with lease(request.device, request.tp) as devices:
            values = request.model_dump(include={"model", "revision", "format"})
            values |= {"checkpoint": str(checkpoint.folder / layout), "device": devices[0]}
            _run([_fill(word, values) for word in entry.rules.command], entry)
        # Opening the checkpoint verifies its digests, in case the command has changed its files.
        store.open(checkpoint.stage, checkpoint.key)
        return Outcome()

    try:
        # Only the command's digest is stored, because the command may contain a secret.
        identity = {"checkpoint": checkpoint.key, "command": value_digest(entry.rules.command)}
        identity["files"] = _named_files_digest(entry)
        store.build("command", identity, make, resume=False)
    except _Failed as failure:
        program = Path(entry.rules.command[0]).name
        fix = "Its output is in the step's log. Run again once the cause is fixed."
        return [rules.GATE_COMMAND.error(program, f"{program} {failure}.", fix)]
    return []


def _named_files_digest(entry: Entry) -> str:
    """Hash the files that the command names, so that editing one invalidates a cached pass."""
    digests = []
    for word in entry.rules.command:
        file = Path(entry.folder or "", word.rpartition("=")[2])
        with suppress(OSError, ValueError):  # Most words are not paths.
            digests += [file_digest(file)] if file.is_file() else []
    return value_digest(digests)


def _fill(word: str, values: dict[str, str]) -> str:
    """Substitute the known {placeholders} in one argument, and keep any other braces."""
    return re.sub(r"\{(\w+)\}", lambda match: values.get(match[1], match[0]), word)


def _run(command: list[str], entry: Entry) -> None:
    # The watchdog ends the command when its stdin closes, even if this process is killed.
    with subprocess.Popen(
        [sys.executable, "-P", watchdog.__file__, *command],
        stdin=subprocess.PIPE,
        stdout=2,
        cwd=entry.folder,
        start_new_session=True,
    ) as process:
        try:
            status = process.wait(entry.rules.command_hours * 3600)
        except subprocess.TimeoutExpired:
            raise _Failed(f"ran past command_hours ({entry.rules.command_hours:g})") from None
    if status != 0:
        raise _Failed(f"exited with status {status}")
