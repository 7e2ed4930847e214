"""The steps of `compare --with`. Each result is cached, so adding a checkpoint scores only it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from quant_pipeline.comparison import divergence
from quant_pipeline.comparison.candidates import Candidate, find_candidates
from quant_pipeline.comparison.options import refuse_ineffective
from quant_pipeline.comparison.report import write_report
from quant_pipeline.comparison.rows import Comparison, Measured, build_comparison
from quant_pipeline.comparison.scores import TaskScorer
from quant_pipeline.data.dataset import (
    build_dataset,
    dataset_identity,
    load_tokens,
    refuse_oversized_generation,
)
from quant_pipeline.data.default import PUBLIC_TEST_CHATS, with_default_data
from quant_pipeline.data.sources import SELF
from quant_pipeline.devices.gpus import device_kind, refuse_unusable_gpus
from quant_pipeline.devices.memory import device_memory
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import FORMATS
from quant_pipeline.fs.digests import file_digest
from quant_pipeline.process import libraries
from quant_pipeline.process.progress import announce
from quant_pipeline.release.comparison import stored_releases
from quant_pipeline.release.report.server import FILE as REPORT_FILE
from quant_pipeline.schema import steps
from quant_pipeline.schema.findings import Outcome
from quant_pipeline.schema.request import parse_options
from quant_pipeline.stages.keys import READS, Reads
from quant_pipeline.stages.resolve import PREFERRED_ENGINES
from quant_pipeline.stages.services import Services
from quant_pipeline.store.artifacts import MissingArtifact, Store
from quant_pipeline.store.chain import Chain
from quant_pipeline.store.releases import all_current
from quant_pipeline.watch.recipes import freeze_request

# Raise this when a change to this package, or to how checkpoints are read, changes its results.
VERSION = 1
# The default number of evaluation sequences, by the kind of device.
DEFAULT_SAMPLES = {"cuda": 64, "cpu": 16}
_FORWARD_PASS = Reads((steps.LOAD_TEST,), (), ("dataset", "reference"), libraries.RUNTIME)


def compare_checkpoints(
    services: Services,
    model: str,
    checkpoints: Sequence[str],
    given: Mapping[str, Any],
    with_trials: bool = False,
) -> Comparison:
    """Score `checkpoints` and the model's releases against the model. `given` holds the options."""
    chain, store = _start_chain(services, model, given), services.store
    releases = (stored_releases if with_trials else all_current)(store, chain.model.name)
    candidates, left_out = find_candidates(services.hub, chain.model, checkpoints, releases)
    if not candidates:
        cause = " ".join(left_out) or f"Nothing is published for {chain.model.name} in {store.url}."
        raise Refusal(cause, "Name a checkpoint with --with.")
    engines = chain.request.engine if "engine" in given else [*PREFERRED_ENGINES]
    scorer = TaskScorer(services, chain, candidates, engines) if chain.request.task else None
    chain = _with_reference(services, _with_dataset(services, chain))
    measured = [
        Measured(one, _divergence(services, chain, one), [*_overlap(store, chain, one)])
        for one in candidates
    ]
    measured = [*map(scorer.add_scores, measured)] if scorer else measured
    comparison = build_comparison(
        chain.request, chain.outcome(store, "dataset"), measured, left_out
    )

    def make(out: Path) -> Outcome:
        write_report(out / REPORT_FILE, comparison)
        return Outcome()

    identity = {"version": VERSION, **vars(comparison)}
    report = store.build("comparison", identity, make, resume=False)
    return replace(comparison, report=f"{report.url}/{REPORT_FILE}")


def _start_chain(services: Services, model: str, given: Mapping[str, Any]) -> Chain:
    options = parse_options(given)
    refuse_unusable_gpus(options.device)
    refuse_ineffective(given, has_task=bool(options.task))
    ref, kind = services.hub.resolve(model), device_kind(options.device)
    defaults = {"evaluation": SELF, "samples": DEFAULT_SAMPLES[kind]}
    # No step here reads the request's format.
    request = freeze_request(ref, next(iter(FORMATS)), defaults | dict(given), None)
    if "evaluation" not in given:
        config, memory = services.hub.fetch_config(ref), device_memory(options.device).total
        if with_default_data(request, config, kind, memory).calibration != [SELF]:
            request = request.model_copy(update={"evaluation": PUBLIC_TEST_CHATS})
    # Progress lines start with the format.
    request = request.model_copy(update={"format": "compare"})
    return Chain(request, services.hub.content_digest(ref))


def _with_dataset(services: Services, chain: Chain) -> Chain:
    request, config = chain.request, services.hub.fetch_config(chain.model)
    is_generated = request.evaluation == SELF

    def build(source: Path, out: Path, device: str) -> Outcome:
        return build_dataset(request, source, out, device, only_evaluation=True)

    def make(out: Path) -> Outcome:
        if not is_generated:
            return build(config, out, "cpu")
        try:
            refuse_oversized_generation(request, config, request.device)
        except Refusal as refusal:
            cause = f"There is too little memory for {request.model} to generate evaluation data."
            raise Refusal(cause, "Give --evaluation a file or a hub data set.") from refusal
        (source,) = services.inputs(chain)
        return services.on_device(chain, lambda device: build(source, out, device))

    identity = {
        "version": VERSION,
        "config": file_digest(config / "config.json"),
        "evaluation": dataset_identity(request, config),
    }
    reads = replace(READS["dataset"], weights=is_generated, device=is_generated)
    dataset = services.build(chain, "dataset", identity, make, reads=reads)
    if not dataset.outcome.facts["sequences"]["held_out"]:
        cause = f"The evaluation data doesn't fill one sequence of {request.length} tokens."
        raise Refusal(cause, "Give more text, or lower --length.")
    return chain.extended([dataset])


def _with_reference(services: Services, chain: Chain) -> Chain:
    def make(out: Path) -> Outcome:
        announce(chain.request.format, "KL", "running the original")
        source, dataset = services.inputs(chain, "dataset")
        services.on_device(chain, lambda on: divergence.save_reference(source, dataset, out, on))
        return Outcome()

    identity = {"version": VERSION}
    return chain.extended([services.build(chain, "reference", identity, make, reads=_FORWARD_PASS)])


def _divergence(
    services: Services, chain: Chain, candidate: Candidate
) -> divergence.Divergence | None:
    def make(_: Path) -> Outcome:
        announce(chain.request.format, "KL", f"running {candidate.name}")
        source, dataset, reference = services.inputs(chain, "dataset", "reference")
        with candidate.opened(services.hub) as stored:
            measured = services.on_device(
                chain, lambda on: divergence.measure(stored, source, dataset, reference, on)
            )
        return Outcome({"divergence": measured})

    identity = {"version": VERSION, "checkpoint": services.hub.content_digest(candidate.ref)}
    artifact = services.build(chain, "divergence", identity, make, reads=_FORWARD_PASS)
    return artifact.outcome.facts["divergence"]


def _overlap(store: Store, chain: Chain, candidate: Candidate) -> list[str]:
    """Return a note if a release was fitted to evaluation sequences. Others' data is unknown."""
    if not (candidate.release and (key := candidate.release.artifacts.get("dataset"))):
        return []
    try:
        fitted = load_tokens(store.open("dataset", key).folder, "calibration")
    except MissingArtifact:
        return []
    scored = load_tokens(chain.folder(store, "dataset"), "held_out")
    length = min(fitted.shape[1], scored.shape[1])
    openings = {row.tobytes() for row in fitted[:, :length].numpy()}
    if count := sum(row.tobytes() in openings for row in scored[:, :length].numpy()):
        return [f"It was calibrated on {count} of the {len(scored)} sequences, which flatters it."]
    return []
