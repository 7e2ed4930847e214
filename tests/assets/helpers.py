import json
import subprocess
import sys
import urllib.request
from contextlib import contextmanager

from click.testing import CliRunner

from quant_pipeline.cli.main import main
from quant_pipeline.schema.request import flag
from tests.servers import free_port, running, wait_for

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


def graphql(url, query):
    body = json.dumps({"query": query}).encode()
    request = urllib.request.Request(f"{url}/graphql", body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=120) as response:
        return json.load(response)["data"]


@contextmanager
def running_ui(program, log):
    """Yield the UI's address once it shows the assets. SIGTERM must then end it."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with running([*program, "ui", "--port", str(port)], log) as process:

        def shows_assets():
            assert process.poll() is None, log.read_text()
            return graphql(url, "{assetNodes {id}}")["assetNodes"]

        wait_for(shows_assets, pause=0.5)
        yield url
        process.terminate()
        process.wait(timeout=180)
