"""An artifact's manifest. It is written last, so an artifact without one is incomplete."""

from dataclasses import asdict, dataclass, field
from typing import Any

from quant_pipeline.errors import Refusal
from quant_pipeline.fs.digests import value_digest
from quant_pipeline.fs.files import Location, read_json
from quant_pipeline.schema.findings import Finding, Outcome

MANIFEST = "manifest.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Manifest:
    identity: dict[str, Any]
    # The SHA-256 of each file, by its name in the artifact.
    files: dict[str, str]
    outcome: Outcome
    seconds: float
    # Each file's size in bytes. Manifests written by version 0.1.0 have no `sizes`.
    sizes: dict[str, int] = field(default_factory=dict)
    # The version of quant-pipeline that built the artifact. Version 0.1.0 did not record it.
    made_by: str | None = None

    @property
    def folder_name(self) -> str:
        """Name the files' folder by its content, so that two workers never overwrite each other."""
        return content_name(self.files)

    def as_json(self) -> dict[str, Any]:
        outcome = "passed" if self.outcome.passed else "failed"
        return {"format_version": FORMAT_VERSION, "verdict": outcome, **asdict(self)}


def content_name(digests: dict[str, str]) -> str:
    return value_digest(digests)[:8]


def stays_inside(name: str) -> bool:
    """Return whether a relative file name stays inside its folder."""
    return not {"", ".."} & set(name.split("/"))


def read_manifest(path: Location) -> Manifest | None:
    """Return the manifest at `path`, or None if it is missing or damaged."""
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
