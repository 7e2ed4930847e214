import json
import subprocess
import sys

from click.testing import CliRunner

from quant_pipeline.cli.main import main
from quant_pipeline.request import flag

ASSETS = [
    "calibration_dataset",
    "calibrated_model",
    "mixed_precision_search",
    "exported_checkpoint",
    "engine_load_test",
]

# Runs a command, and fails if it imported torch.
WITHOUT_TORCH = """
import sys
from quant_pipeline.cli.main import main
try:
    main()
finally:
    assert "torch" not in sys.modules, "torch was imported"
"""


def as_flags(options):
    return [
        word
        for name, value in options.items()
        for each in (value if isinstance(value, list) else [value])
        for word in (flag(name), str(each))
    ]


def invoke(*words):
    return CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)


def invoke_without_torch(*words, before=""):
    command = [sys.executable, "-c", before + WITHOUT_TORCH, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]
