"""The record that makes a folder an artifact. It is written last."""

from dataclasses import asdict, dataclass, field
from typing import Any

from quant_pipeline.errors import Refusal
from quant_pipeline.findings import Finding, Outcome
from quant_pipeline.fs.digests import value_digest
from quant_pipeline.fs.files import Location, read_json

MANIFEST = "manifest.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Manifest:
    identity: dict[str, Any]
    # The SHA-256 of each file, by its name in the artifact.
    files: dict[str, str]
    outcome: Outcome
    seconds: float
    # In bytes, by name. The first release's manifests have none.
    sizes: dict[str, int] = field(default_factory=dict)
    # The version of quant-pipeline that made it. The first release's manifests have none.
    made_by: str | None = None

    @property
    def folder_name(self) -> str:
        """Named by content, so that two workers never write different bytes to one place."""
        return content_name(self.files)

    def as_json(self) -> dict[str, Any]:
        verdict = "passed" if self.outcome.passed else "failed"
        return {"format_version": FORMAT_VERSION, "verdict": verdict, **asdict(self)}


def content_name(digests: dict[str, str]) -> str:
    return value_digest(digests)[:8]


def stays_inside(name: str) -> bool:
    return not {"", ".."} & set(name.split("/"))


def read_manifest(path: Location) -> Manifest | None:
    """The manifest at `path`, or None if it is missing or damaged."""
    fields = read_json(path)
    try:
        if fields["format_version"] > FORMAT_VERSION:
            raise Refusal(
                f"{path} was written by a newer quant-pipeline.",
                "Upgrade, or choose another --store.",
            )
        checks = {
            check: [Finding(**finding) for finding in findings]
            for check, findings in fields["outcome"]["checks"].items()
        }
        outcome = Outcome(fields["outcome"]["facts"], checks)
        manifest = Manifest(
            fields["identity"],
            fields["files"],
            outcome,
            fields["seconds"],
            fields.get("sizes", {}),
            fields.get("made_by"),
        )
        escapes = not all(map(stays_inside, manifest.files))
        return None if escapes or (fields["verdict"] == "passed") != outcome.passed else manifest
    except (KeyError, TypeError, AttributeError):
        return None
