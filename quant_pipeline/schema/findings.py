"""Findings, which checks report, and outcomes, which stages return."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Severity = Literal["error", "warning", "unchecked", "info"]


@dataclass(frozen=True)
class Finding:
    """One observation under a rule, such as a fault. Only an `error` blocks publishing."""

    rule: str
    severity: Severity
    subject: str
    message: str
    fix: str = ""


@dataclass(frozen=True)
class Served(Finding):
    """The finding that an engine served the files under `check` and agreed with our reader.

    The subject is the engine.
    """

    verdict: str = ""
    evidence: Mapping[str, Any] = field(default_factory=dict, hash=False)


def passed(findings: Iterable[Finding]) -> bool:
    return all(finding.severity != "error" for finding in findings)


@dataclass(frozen=True)
class Outcome:
    """A stage's measurements, as `facts.py` types them, and the findings of its named checks."""

    facts: Mapping[str, Any] = field(default_factory=dict)
    checks: dict[str, list[Finding]] = field(default_factory=dict)

    @property
    def findings(self) -> list[Finding]:
        return [finding for findings in self.checks.values() for finding in findings]

    @property
    def passed(self) -> bool:
        return passed(self.findings)
