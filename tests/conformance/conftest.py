import json
import os
import subprocess
from pathlib import Path

import pytest

from quant_pipeline.checkpoint.files import read_config
from quant_pipeline.engines.engine import SERVERS
from quant_pipeline.engines.server import Launch
from quant_pipeline.serving.logs import read_log
from tests.conformance.emulation import ENVIRONMENT

PYTHON = ENVIRONMENT / "bin" / "python"


@pytest.fixture(scope="session")
def vllm(tmp_path_factory):
    """`vllm(export)` loads an export with the flags that the load test would launch it with."""
    if not PYTHON.exists():
        pytest.skip("vLLM's loader is not installed: run `make conformance`")
    folder = tmp_path_factory.mktemp("vllm")
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(
            [PYTHON, "-u", Path(__file__).with_name("vllm_loader.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env=os.environ | {"VLLM_CACHE_ROOT": str(folder), "VLLM_CONFIG_ROOT": str(folder)},
        ) as loader,
    ):

        def load(export, **options):
            request = export.request.model_copy(update=options)
            config, server = read_config(export.checkpoint), SERVERS["vllm"]
            flags = server.serve(Launch(str(export.checkpoint), request, config))[2:]
            before = len(read_log(folder / "log"))
            print(json.dumps(["--model", *flags]), file=loader.stdin, flush=True)
            reply = loader.stdout.readline()
            said = read_log(folder / "log")[before:]
            assert reply, said
            return json.loads(reply) | {"log": said}

        yield load
