"""Printing helpers that the commands share."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO

from rich.console import Console
from rich.text import Text

from quant_pipeline.schema.findings import Finding

# Markup is off so that model names, paths and generated text stay text.
console = Console(markup=False, highlight=False, emoji=False)

SEVERITY_STYLES = {"error": "bold red", "warning": "yellow", "unchecked": "cyan", "info": "dim"}


def print_findings(findings: Iterable[Finding]) -> None:
    for finding in findings:
        label = Text(finding.severity, SEVERITY_STYLES[finding.severity])
        console.print(
            label, f"[{finding.rule}] {finding.subject}: {finding.message}", soft_wrap=True
        )
        if finding.fix:
            console.print(f"  {finding.fix}", soft_wrap=True)


@contextmanager
def json_lines() -> Iterator[Callable[[Any], None]]:
    """Yield a function that prints one line of JSON. All other output goes to standard error."""
    with reserved_stdout() as stdout:
        yield lambda value: print(json.dumps(value), file=stdout, flush=True)


@contextmanager
def reserved_stdout() -> Iterator[TextIO]:
    """Yield standard output, and send whatever is printed in any other way to standard error."""
    stdout = sys.stdout
    stdout.flush()
    # Child processes and C libraries write to descriptor 1, whatever `sys.stdout` is.
    with os.fdopen(os.dup(1), "w") as original:
        target = original if stdout is sys.__stdout__ else stdout
        os.dup2(2, 1)
        try:
            with redirect_stdout(sys.stderr):
                yield target
        finally:
            stdout.flush()
            os.dup2(original.fileno(), 1)
