"""`quant-pipeline check`, which inspects any quantized checkpoint."""

from collections import Counter
from dataclasses import asdict
from typing import Any

import click

from quant_pipeline.api import check
from quant_pipeline.cli.output import console, json_lines, print_findings
from quant_pipeline.engines.engine import SERVERS
from quant_pipeline.inspector.checkpoint import status, was_not_run
from quant_pipeline.schema.findings import Finding, Served, passed

STATUS_LABELS = {
    "passed": ("Passed", "bold green"),
    "failed": ("Failed", "bold red"),
    "unchecked": ("Not fully checked", "bold cyan"),
}


@click.command("check")
@click.argument("checkpoint")
@click.option(
    "--engine",
    "engines",
    multiple=True,
    metavar="NAME[@VERSION][,...]",
    help=f"Apply these engines' rules: {', '.join(SERVERS)}.",
)
@click.option(
    "--source", metavar="MODEL", help="The original model, to compare files and layer outputs with."
)
@click.option(
    "--tp",
    default=1,
    show_default=True,
    help="The tensor-parallel size that the checkpoint must support.",
)
@click.option("--ep", is_flag=True, help="Each of those ranks will hold whole experts.")
@click.option(
    "--gpu", help="The GPU that will serve it: a name such as h100, or a compute capability."
)
@click.option(
    "--deep",
    is_flag=True,
    help="Compute logits from the files, and also serve them on a configured vLLM or sglang-cpu.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one line of JSON.")
@click.pass_context
def command(context: click.Context, as_json: bool, **options: Any) -> None:
    """Find the faults in a quantized CHECKPOINT: a folder, a hub id or an s3:// URL.

    Without --source or --deep, only headers, small files and scales are read.
    """
    if as_json:
        with json_lines() as emit:
            findings = check(**options)
            emit(_as_json(findings))
    else:
        findings = check(**options)
        print_findings(findings)
        _print_status(findings, options)
    context.exit(_exit_status(findings))


def _exit_status(findings: list[Finding]) -> int:
    """Return 1 if a check failed, 2 if a requested numerical check couldn't run, or else 0."""
    if not passed(findings):
        return 1
    return 2 if was_not_run(findings) else 0


def _as_json(findings: list[Finding]) -> dict[str, Any]:
    ok, served = passed(findings), [finding for finding in findings if isinstance(finding, Served)]
    return {
        "ok": _exit_status(findings) == 0,
        "status": status(findings),
        "findings": [asdict(finding) for finding in findings],
        "engines": {finding.subject: finding.verdict if ok else "failed" for finding in served},
        "evidence": {finding.subject: finding.evidence for finding in served},
    }


def _print_status(findings: list[Finding], options: dict[str, Any]) -> None:
    label, style = STATUS_LABELS[status(findings)]
    counts = Counter(finding.severity for finding in findings)
    tally = [f"{counts[kind]} {kind}{'s' * (counts[kind] != 1)}" for kind in ("error", "warning")]
    console.print(f"{label}: {', '.join(tally)}.", style=style)
    deeper_checks = {
        "engines": "--engine for an engine's own rules",
        "source": "--source to compare with the original",
        "deep": "--deep to compute logits",
    }
    if hints := [hint for option, hint in deeper_checks.items() if not options[option]]:
        console.print(f"Add {'; '.join(hints)}.", style="dim", soft_wrap=True)
