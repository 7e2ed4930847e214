"""Run the real stages on a small twin of the model, so that failures show before the long run."""

import shutil
import tempfile
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from quant_pipeline.calibration.calibrate import calibrate
from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.data.dataset import save_tokens
from quant_pipeline.devices.faults import describe, explain_machine_faults
from quant_pipeline.devices.gpus import device_names
from quant_pipeline.engines.engine import parse_engine
from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.export.checkpoint import export
from quant_pipeline.fs.home import log_folder
from quant_pipeline.loadtest.load_test import load_test
from quant_pipeline.models.inventory import Inventory, take_inventory
from quant_pipeline.models.twin_sizes import VOCABULARY
from quant_pipeline.planning.feasibility import Selection, select
from quant_pipeline.preflight.rehearsal.layer_inputs import check_layer_inputs
from quant_pipeline.preflight.rehearsal.twin import build_twin
from quant_pipeline.preflight.rehearsal.twin_adapter import twin_adapters
from quant_pipeline.preflight.rehearsal.twin_spec import (
    LENGTH,
    SEQUENCES,
    loader_ranks,
    twin_recipe,
    twin_request,
    twin_width,
)
from quant_pipeline.process.fork_server import warm_up
from quant_pipeline.schema import rules, steps
from quant_pipeline.schema.facts import RehearsalFacts
from quant_pipeline.schema.findings import Finding, Outcome
from quant_pipeline.schema.request import Request
from quant_pipeline.search.scores import score
from quant_pipeline.search.search import search
from quant_pipeline.serving.launcher import Launchers
from quant_pipeline.serving.logs import READ_THE_LOG

LAYER_INPUTS = "layers_get_their_own_inputs"
LAYER_BY_LAYER = "to run one layer at a time"


def rehearse(
    request: Request,
    config_folder: Path,
    out: Path,
    device: str,
    launchers: Launchers | None = None,
) -> Outcome:
    """Run each stage on the twin, and report the first one that raises or fails a check."""
    has_ranks = len(device_names(request.device)) > 1
    if has_ranks or any(parse_engine(engine).name == "transformers" for engine in request.engine):
        warm_up()
    inventory = take_inventory(config_folder)
    selection = select(request, read_config(config_folder), inventory)
    checks: dict[str, list[Finding]] = {LAYER_INPUTS: [], "rehearsal_passes": []}
    with tempfile.TemporaryDirectory() as scratch:
        twin = Path(scratch, "twin")
        stages = _stages(
            request, selection, inventory, config_folder, twin, device, launchers or {}
        )
        for stage, run in stages:
            outcome = _attempt(run, twin.parent)
            if errors := [finding for finding in outcome.findings if finding.severity == "error"]:
                name = LAYER_INPUTS if stage == LAYER_BY_LAYER else "rehearsal_passes"
                checks[name] = _explained(errors, stage, twin.parent)
                break
    facts: RehearsalFacts = {
        "recipe": selection.spec.as_json(),
        "engines": outcome.facts.get("engines", {}),
    }
    return Outcome(facts, checks)


def _stages(
    request: Request,
    selection: Selection,
    model: Inventory,
    config: Path,
    twin: Path,
    device: str,
    launchers: Launchers,
) -> Iterator[tuple[str, Callable[[], Outcome]]]:
    """Yield the name and function of each piece of work, starting with building the twin."""

    ranks = loader_ranks(request)

    def build() -> Outcome:
        take_inventory(build_twin(config, twin, model, ranks * twin_width(selection.spec)))
        return Outcome()

    def folder(name: str) -> Path:
        (twin.parent / name).mkdir()
        return twin.parent / name

    yield "to be built", build
    inventory = take_inventory(twin)
    spec = twin_recipe(selection.spec, model, inventory, selection.layouts)
    adapters = twin_adapters(request.adapter, model, inventory, twin.parent / "adapter")
    request = twin_request(request, spec, inventory).model_copy(update={"adapter": adapters})
    generator = torch.Generator().manual_seed(0)
    tokens = {
        part: torch.randint(VOCABULARY, (count, LENGTH), generator=generator)
        for part, count in SEQUENCES.items()
    }
    dataset, codes, final, files = map(folder, ("text", "codes", "final", "files"))
    save_tokens(dataset, tokens)

    scores = folder("scores") if request.has_budget else None
    loaded = folder("loaded")

    def test_export() -> Outcome:
        checkpoints = {layout.name: layout for layout in files.iterdir()}
        inputs = (request, twin, dataset, final, selection.layouts, checkpoints)
        return load_test(*inputs, launchers, loaded, device, rehearsal=True, loader_tp=ranks)

    searching: dict[str, Callable[[], Outcome]] = {}
    if scores:
        searching["scoring"] = partial(score, request, twin, dataset, codes, scores, device)
    searching["the search"] = partial(search, request, twin, dataset, codes, scores, final, device)
    # Each step's work on the twin, by the name that a failure's message gives it.
    work: dict[steps.Step, dict[str, Callable[[], Outcome]]] = {
        steps.REHEARSAL: {
            LAYER_BY_LAYER: partial(check_layer_inputs, twin, tokens["held_out"], device)
        },
        steps.CALIBRATION: {
            "calibration": partial(calibrate, twin, tokens["calibration"], spec, codes, device)
        },
        steps.SEARCH: searching,
        steps.EXPORT: {
            "the export": partial(export, request, twin, final, selection.layouts, files, device)
        },
        steps.LOAD_TEST: {"the load test": test_export},
    }
    for step in steps.REHEARSED:
        yield from work[step].items()


def _attempt(run: Callable[[], Outcome], scratch: Path) -> Outcome:
    try:
        with explain_machine_faults():
            return run()
    except (OSError, Unavailable):
        raise  # The machine is at fault rather than the request, so the failure must not be cached.
    except Refusal as refusal:
        finding = rules.CALIBRATION_PATH.error("the twin", refusal.cause, refusal.fix)
    except Exception as error:
        (scratch / "traceback.log").write_text(traceback.format_exc(), "utf-8", "replace")
        finding = rules.CALIBRATION_PATH.error("the twin", f"{describe(error)[:2000].rstrip('.')}.")
    return Outcome({}, {"raised": [finding]})


def _explained(errors: list[Finding], stage: str, scratch: Path) -> list[Finding]:
    """Add the failed stage to each error, with copies of the logs that outlive `scratch`."""
    logs = ""
    if files := list(scratch.rglob("*.log")):
        saved_logs = tempfile.mkdtemp(prefix="rehearsal-", dir=log_folder())
        logs = f" See {', '.join(sorted(shutil.copy(file, saved_logs) for file in files))}."
    context = f"In the rehearsal, a small twin of this model failed {stage}."
    errors = [
        replace(
            finding,
            message=f"{finding.message} {context}",
            fix=finding.fix.replace(READ_THE_LOG, "") + logs,
        )
        for finding in errors
    ]
    for error in errors:
        if error.rule == rules.RESOURCES.id:
            raise Unavailable(error.message, error.fix)
    return errors
