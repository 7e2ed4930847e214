"""Have SGLang's loader judge a small model of every type that it and transformers share.

    python -m tests.preflight.rehearsal.sglang_coverage [TYPE ...]

Results are kept in build/, so an interrupted run resumes. The types that are named are run again.
"""

import json
import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch

from quant_pipeline.errors import Refusal
from quant_pipeline.loadtest.on_loader import try_loader
from quant_pipeline.models.twin_sizes import VOCABULARY
from quant_pipeline.planning.feasibility import assess
from quant_pipeline.schema.request import Request
from quant_pipeline.serving.launcher import configured_launchers, find_installation
from tests.conformance.sglang_loader import quick_loader
from tests.loadtest.exports import make_export
from tests.preflight.rehearsal.coverage import PAGE, TARGET
from tests.preflight.rehearsal.model_types import types_among
from tests.preflight.rehearsal.sglang_types import published_model

TABLE = re.compile(r"(<!-- sglang coverage -->\n).*?(<!-- end of sglang coverage -->)", re.DOTALL)
PROGRESS = PAGE.parents[1] / "build" / "sglang-coverage.json"
FORMATS = ("fp8_dynamic", "nvfp4")
OPTIONS = {"engine": ["sglang"], "gpu": "b200"}
TOKENS = torch.randint(VOCABULARY, (6, 32), generator=torch.Generator().manual_seed(0))
# Two draft models, which need another model's states, and a classifier.
NOT_STAND_ALONE = {"gemma4_assistant", "gemma4_unified_assistant", "shieldgemma2"}
UNJUDGED = "It would be published as `contract`. "


def obstacle(installed, source, format):
    """Why this model's export is not `loaded`, or None."""
    options = OPTIONS | {"trust_remote_code": any(source.glob("*.py"))}
    request = Request(model="m", revision="r", format=format, **options)
    layout = assess(request, source).facts["layouts"]["sglang"]
    (folder := source.with_name(format)).mkdir()
    export = make_export(source, folder, format, layout, TOKENS, **options)
    outcome = try_loader(installed, request, export.checkpoint, folder)
    if outcome.facts["verdict"] == "loaded":
        return None
    message = outcome.findings[0].message.replace(str(export.checkpoint), "the checkpoint")
    return UNJUDGED + message if outcome.passed else message.rpartition("read the files. ")[2]


def obstacles(installed, model_type, classes, folder):
    if model_type in NOT_STAND_ALONE:
        return dict.fromkeys(FORMATS, "It is not a stand-alone language model.")
    found = {}
    try:
        source = published_model(model_type, folder / "source", classes)
        for format in FORMATS:
            try:
                found[format] = obstacle(installed, source, format)
            except Refusal as refusal:
                found[format] = refusal.cause
    except Exception as error:  # The rehearsal refuses whatever raises.
        cause = error.cause if isinstance(error, Refusal) else f"{type(error).__name__}: {error}"
        return dict.fromkeys(FORMATS, " ".join(cause.split()).partition(". ")[0]) | found
    return found


def table(results):
    types, apart = defaultdict(list), sorted(NOT_STAND_ALONE & {*results})
    types["They are not stand-alone language models."] = [f"`{name}`" for name in apart]
    for model_type, reasons in results.items():
        if model_type in apart:
            continue
        failed = {format: reason for format, reason in reasons.items() if reason}
        where = f" (only in `{next(iter(failed))}`)" if len(failed) == 1 else ""
        types[next(iter(failed.values()), None)].append(f"`{model_type}`{where}")
    loading = types.pop(None, [])
    count, models = len(loading), len(results) - len(apart)
    shares = f"{count / len(results):.0%}, or {count / models:.0%} of the {models} that stand alone"
    lines = [f"{count} of {len(results)} load in both ({shares}): {', '.join(loading)}.", ""]
    lines += ["| Not published | Why |", "|---|---|"]
    lines += [f"| {', '.join(own)} | {reason} |" for reason, own in sorted(types.items())]
    return "\n".join(lines) + "\n"


def main(chosen):
    PROGRESS.parent.mkdir(exist_ok=True)
    results = json.loads(PROGRESS.read_text()) if PROGRESS.exists() else {}
    with quick_loader() as ask:
        installed = find_installation("sglang", configured_launchers({})["sglang"])
        served, parsed = ask("10.0", [])
        classes = {kind: name for kind, name in types_among(served).items() if kind in parsed}
        for model_type in chosen or [name for name in classes if name not in results]:
            with tempfile.TemporaryDirectory() as scratch:
                results[model_type] = obstacles(installed, model_type, classes, Path(scratch))
            PROGRESS.write_text(json.dumps(results, indent=1))
            print(model_type, *{r or "loads" for r in results[model_type].values()}, flush=True)
    if chosen:
        return not any(reason for name in chosen for reason in results[name].values())
    results = {name: results[name] for name in classes}
    PAGE.write_text(TABLE.sub(lambda m: m[1] + table(results) + m[2], PAGE.read_text()))
    PROGRESS.unlink()
    reasons = [[*filter(None, result.values())] for result in results.values()]
    slipped = any(reason.startswith(UNJUDGED) for own in reasons for reason in own)
    return reasons.count([]) >= TARGET * len(reasons) and not slipped


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
