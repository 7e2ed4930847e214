"""Rehearse every model type that transformers and vLLM share, and write the table of the results.

python -m tests.preflight.rehearsal.coverage [TYPE ...]
"""

import os
import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from quant_pipeline.cli.plan import forecast
from quant_pipeline.resources.services import local_services
from tests.preflight.rehearsal.model_types import real_config, shared_types

PAGE = Path(__file__).parents[3] / "docs" / "architectures.md"
TABLE = re.compile(r"(<!-- coverage -->\n).*?(<!-- end of coverage -->)", re.DOTALL)
TARGET = 0.9
FORMAT, OPTIONS = "fp8", {"engine": ["vllm"], "device": "cpu"}


def plan(model_type, folder, format=FORMAT, **options):
    """What `plan` says of a folder with this type's config. A crash is raised."""
    real_config(model_type).save_pretrained(folder / model_type)
    services = local_services(str(folder / "store"))
    return forecast(services, str(folder / model_type), format, OPTIONS | options, with_costs=False)


def refusal(planned):
    error = next((one for one in planned.findings if one.severity == "error"), None)
    return error and error.message.partition(" In the rehearsal")[0]


def table(reasons):
    types = defaultdict(list)
    for model_type, reason in reasons.items():
        types[reason].append(f"`{model_type}`")
    passing = types.pop(None, [])
    lines = [f"{len(passing)} of {len(reasons)} pass: {', '.join(passing)}.", ""]
    lines += ["| Refused | Why |", "|---|---|"]
    lines += [f"| {', '.join(own)} | {reason} |" for reason, own in types.items()]
    return "\n".join(lines) + "\n"


def main(chosen):
    reasons = {}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["QUANT_PIPELINE_HOME"] = scratch
        for model_type in chosen or shared_types():
            reasons[model_type] = refusal(plan(model_type, Path(scratch)))
            print(model_type, reasons[model_type] or "passes", flush=True)
    if not chosen:
        PAGE.write_text(TABLE.sub(lambda m: m[1] + table(reasons) + m[2], PAGE.read_text()))
    return sum(reason is None for reason in reasons.values()) >= TARGET * len(reasons)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
