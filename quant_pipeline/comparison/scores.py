"""Score the original and each checkpoint on `--task`s, all on one engine."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.comparison.candidates import Candidate
from quant_pipeline.comparison.rows import Measured
from quant_pipeline.data.tokenizer import Tokenizer
from quant_pipeline.engines.engine import SERVERS, parse_engine
from quant_pipeline.errors import Refusal
from quant_pipeline.inspector.checkpoint import check_checkpoint
from quant_pipeline.inspector.locate import open_checkpoint
from quant_pipeline.models.skeleton import build_skeleton, trusting_remote_code
from quant_pipeline.preflight.mistakes import refuse_mistaken_deployment
from quant_pipeline.preflight.servers import refuse_uneven_original
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.stages.keys import READS
from quant_pipeline.stages.services import Services
from quant_pipeline.stages.tasks import ScoredModel, score_model, score_original
from quant_pipeline.store.artifacts import Artifact, FailedArtifact
from quant_pipeline.store.chain import Chain
from quant_pipeline.tasks.checks import judge
from quant_pipeline.tasks.evaluate import list_tasks, load_scored, scoring_engine

EMBEDDED = "transformers"


class TaskScorer:
    """Chooses the engine when it is made, so that mistakes are refused before any model runs."""

    def __init__(
        self, services: Services, chain: Chain, candidates: list[Candidate], engines: list[str]
    ) -> None:
        """Of `engines`, the first that can run here and load the most candidates is chosen."""
        self._services, self._chain = services, chain
        original = services.hub.fetch_config(chain.model)
        self._listed = list_tasks(chain.request, original)
        untokenized = {one.name: self._tokenizer_obstacle(one) for one in candidates}
        options: dict[str, dict[str, str]] = {}
        for engine in self._runnable(engines):
            found = {
                one.name: untokenized[one.name] or self._obstacle(one, engine) for one in candidates
            }
            options[engine] = {name: reason for name, reason in found.items() if reason}
            if found == untokenized:
                break
        self._engine = min(options, key=lambda engine: len(options[engine]))
        self._obstacles = options[self._engine]
        deployed, config = (
            _with_options(chain, engine=[self._engine]).request,
            read_config(original),
        )
        refuse_mistaken_deployment(deployed, {"ep"}, config)
        refuse_uneven_original(deployed, config)
        if len(self._obstacles) == len(candidates):
            name, reason = next(iter(self._obstacles.items()))
            cause = f"No checkpoint can be scored on {self._engine}. {name}: {reason}"
            fix = "Correct that" if untokenized[name] else "Install an engine that serves them"
            raise Refusal(cause, f"{fix}, or leave --task out.")
        # These facts are those of a run, with which the original's scores are therefore shared.
        facts = {"tasks": self._listed, "engine": self._engine, "cap": 0}
        task_list = services.store.build("task_list", facts, lambda _: Outcome(facts))
        self._chain = _with_options(chain.extended([task_list]), engine=[self._engine])

    def add_scores(self, measured: Measured) -> Measured:
        """Return `measured` with its task scores, or with a note that says why it has none."""

        def unscored(reason: str) -> Measured:
            return replace(measured, notes=[*measured.notes, f"It has no task scores. {reason}"])

        if obstacle := self._obstacles.get(measured.candidate.name):
            return unscored(obstacle)
        reference, artifact = self._original.folder, self._score(measured.candidate)
        if not artifact.outcome.passed:
            return unscored(f"{artifact.outcome.findings[0].message} See {artifact.url}.")
        original, quantized = (load_scored(one, reference) for one in (reference, artifact.folder))
        outcome = judge(self._chain.request, self._engine, self._listed, original, quantized, 0)
        items = {name: [i["score"] for i in items] for name, items in quantized["tasks"].items()}
        notes = [*measured.notes, *(f"{f.subject}: {f.message}" for f in outcome.findings)]
        scores = {"tasks": outcome.facts["tasks"], "items": items, "task_engine": self._engine}
        return replace(measured, notes=notes, **scores)

    @cached_property
    def _original(self) -> Artifact:
        artifact = score_original(self._services, self._chain)
        if not artifact.outcome.passed:
            raise FailedArtifact(artifact.stage, artifact.outcome)
        return artifact

    def _score(self, candidate: Candidate) -> Artifact:
        services, is_plain = self._services, _is_loaded_plain(candidate, self._engine)
        chain = _with_options(self._chain, kv_cache="fp8" if candidate.kv_cache == "fp8" else None)
        digest = services.hub.content_digest(candidate.ref)
        reads = replace(READS["checkpoint_tasks"], upstream=())
        with ExitStack() as stack:

            def folder() -> Path:
                return stack.enter_context(candidate.opened(services.hub)).folder

            model = ScoredModel(candidate.name, folder, is_plain, {"checkpoint": digest})
            return score_model(services, chain, "checkpoint_tasks", model, reads)

    def _runnable(self, engines: list[str]) -> list[str]:
        services, chain = self._services, self._chain
        size, runnable, refusals = _size_in_memory(services, chain), [], []
        for engine in engines:
            request = _with_options(chain, engine=[engine]).request
            try:
                runnable.append(scoring_engine(request, services.launchers, self._listed, size))
            except Refusal as refusal:
                refusals.append(refusal)
        if not runnable:
            raise refusals[0]
        return runnable

    def _tokenizer_obstacle(self, candidate: Candidate) -> str | None:
        """Say why a checkpoint's own tokenizer, which any engine would use, can't put the tasks."""
        with open_checkpoint(candidate.address, weights=False) as stored:
            try:
                tokenizer = Tokenizer(stored.folder, self._chain.request.trust_remote_code)
            except Refusal as refusal:
                return f"Its tokenizer can't be used. {refusal.fix}"
        is_chat = any(task["settings"]["chat"] for task in self._listed.values())
        if is_chat and not tokenizer.inner.chat_template:
            return "It lacks the original's chat template, so it needs --no-task-chat."
        return None

    def _obstacle(self, candidate: Candidate, engine: str) -> str | None:
        """Say why the engine would fail on a checkpoint, or would misread it and still score it."""
        if _is_loaded_plain(candidate, engine):
            return None
        if candidate.is_rotated and not SERVERS[parse_engine(engine).name].applies_rotations:
            return f"{engine} ignores its rotation."
        request = self._chain.request
        findings = check_checkpoint(candidate.address, [engine], tp=request.tp, ep=request.ep)
        return next((f"{f.subject}: {f.message}" for f in findings if f.severity == "error"), None)


def _is_loaded_plain(candidate: Candidate, engine: str) -> bool:
    """Whether it is loaded as an original is. transformers can then score any layout's weights."""
    is_embedded = parse_engine(engine).name == EMBEDDED
    return not candidate.layout or (is_embedded and candidate.is_weight_only)


def _size_in_memory(services: Services, chain: Chain) -> int:
    with trusting_remote_code(chain.request.trust_remote_code):
        skeleton = build_skeleton(services.hub.fetch_config(chain.model))
    return sum(parameter.nbytes for parameter in skeleton.parameters())


def _with_options(chain: Chain, **options: object) -> Chain:
    return replace(chain, request=chain.request.model_copy(update=options))
