"""The chain, which carries the request and the artifacts' keys from one stage to the next."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from quant_pipeline.hub.fetch import ModelRef
from quant_pipeline.schema.facts import Facts, facts_of
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.schema.request import Request
from quant_pipeline.store.artifacts import Artifact, FailedArtifact, MissingArtifact, Store


@dataclass(frozen=True)
class Chain:
    """A frozen request, and the keys of the artifacts made for it so far."""

    request: Request
    # The digest of the model's files. Cache keys hold this and not the revision, so that a commit
    # that changes only the model card invalidates no calibration.
    content: str
    keys: dict[str, str] = field(default_factory=dict)

    @property
    def model(self) -> ModelRef:
        return ModelRef(self.request.model, self.request.revision)

    def extended(self, artifacts: Iterable[Artifact]) -> Self:
        return replace(
            self, keys=self.keys | {artifact.stage: artifact.key for artifact in artifacts}
        )

    def options(self, *names: str) -> dict[str, Any]:
        """Return the named options of the request, for a stage's cache key."""
        return {name: getattr(self.request, name) for name in names}

    def inputs(self, *stages: str) -> dict[str, str]:
        """Return the keys of these upstream stages, for a stage's cache key."""
        return {stage: self.keys[stage] for stage in stages}

    def folder(self, store: Store, stage: str) -> Path:
        return store.open(stage, self.keys[stage]).folder

    def outcome(self, store: Store, stage: str) -> Outcome:
        outcome = store.outcome(stage, self.keys[stage])
        if outcome is None:
            raise MissingArtifact(stage, self.keys[stage])
        return outcome

    def outcomes(self, store: Store) -> dict[str, Outcome]:
        return {stage: self.outcome(store, stage) for stage in self.keys}

    def remaining_outcomes(self, store: Store) -> dict[str, Outcome]:
        """Return the outcomes of the artifacts that `gc` has not removed."""
        found = {stage: store.outcome(stage, key) for stage, key in self.keys.items()}
        return {stage: outcome for stage, outcome in found.items() if outcome}

    def facts(self, store: Store) -> Facts:
        return facts_of(self.outcomes(store))

    def is_published(self, store: Store) -> bool:
        return "gates" in self.keys and self.outcome(store, "gates").passed

    def refuse_if_failed(self, store: Store) -> None:
        """Refuse to build on a failed artifact. Dagster's checks block only their own run."""
        for stage, outcome in self.outcomes(store).items():
            if not outcome.passed:
                raise FailedArtifact(stage, outcome)

    def as_json(self) -> dict[str, Any]:
        return {"request": self.request.model_dump(), "content": self.content, "keys": self.keys}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(Request.from_stored(fields["request"]), fields["content"], fields["keys"])
