"""Publish every architecture in every format, and write the table in docs/architectures.md.

python -m tests.preflight.rehearsal.architecture_table
"""

import os
import re
import tempfile
from pathlib import Path

from quant_pipeline.api import Options, Refusal, quantize
from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.engines.engine import CONTRACTS
from quant_pipeline.engines.serving import anywhere, layout_for
from quant_pipeline.formats import ALL
from tests.preflight.rehearsal.helpers import text_file
from tests.tiny_models import ARCHITECTURES, build_tiny_model

PAGE = Path(__file__).parents[3] / "docs" / "architectures.md"
TABLE = re.compile(r"^\| Architecture \|.*?\n\n", re.DOTALL | re.MULTILINE)


def row(architecture, folder):
    model = build_tiny_model(architecture, folder / architecture, sharded=True)
    return f"| `{architecture}` | {' | '.join(cell(model, format) for format in ALL)} |"


def cell(model, format):
    """One run for all the engines that don't refuse the pairing outright."""
    engines = engines_for(model, format)
    options = Options(engine=engines, calibration=[text_file(model)], samples=8, length=64)
    try:
        result = quantize(model, format, options)
    except Refusal as refusal:
        return f"refused: {refusal.cause}"
    if result.status != "published":
        return f"failed: {next(f for f in result.findings if f.severity == 'error').message}"
    return listed(engines)


def engines_for(model, format):
    return [name for name in CONTRACTS if serves(name, format, model)]


def listed(engines):
    return "all" if len(engines) == len(CONTRACTS) else ", ".join(engines)


def serves(engine, format, model):
    try:
        layout_for(engine, anywhere({format}, read_config(model)), read_config(model))
    except Refusal:
        return False
    return True


def main():
    lines = [f"| Architecture | {' | '.join(f'`{name}`' for name in ALL)} |"]
    lines.append("|---" * (1 + len(ALL)) + "|")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["QUANT_PIPELINE_HOME"] = scratch
        for architecture in ARCHITECTURES:
            lines.append(row(architecture, Path(scratch)))
            print(lines[-1], flush=True)
    PAGE.write_text(TABLE.sub(lambda _: "\n".join(lines) + "\n\n", PAGE.read_text()))


if __name__ == "__main__":
    main()
