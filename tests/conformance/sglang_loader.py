"""SGLang's loader probe in long-lived processes, so that SGLang is imported once for each GPU.

Run as a script in SGLang's environment, this judges the checkpoint that each line of input names.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

ENVIRONMENT = Path(__file__).parents[2] / ".venv-engine-sglang-cpu"
PROBE = "quant_pipeline.serving.sglang_cpu.probe"


@contextmanager
def quick_loader():
    """Configure an SGLang that only loads. Yields `ask(capability, flags, log)`."""
    from quant_pipeline.serving import launcher, loader_probe

    @cache
    def process(capability):
        command = [ENVIRONMENT / "bin/python", "-P", __file__, capability]
        variables = os.environ | {"SGLANG_CACHE_DIR": scratch}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return stack.enter_context(subprocess.Popen(command, env=variables, **pipes))

    def ask(capability, flags, log=os.devnull):
        print(json.dumps([flags, str(log)]), file=process(capability).stdin, flush=True)
        return json.loads(process(capability).stdout.readline())

    def run_probe(command, log):
        capability, *flags = command[command.index(PROBE) + 1 :]
        return ask(capability, flags, log)

    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        variable = {launcher.launcher_variable("sglang"): str(ENVIRONMENT)}
        stack.enter_context(patch.dict(os.environ, variable))
        stack.enter_context(patch.object(loader_probe, "run_probe", run_probe))
        never = property(lambda _: False, lambda *_: None)
        stack.enter_context(patch.object(launcher.Installation, "serves", never))
        yield ask


def answer_questions(capability):
    from quant_pipeline.serving.sglang_cpu.probe.__main__ import judge, prepare

    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    prepare(capability)
    from sglang.srt.models.registry import ModelRegistry
    from transformers import CONFIG_MAPPING

    for flags, log in map(json.loads, sys.stdin):
        with Path(log).open("w") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        # Without flags, the question is which model classes and model types SGLang knows.
        answer = (
            judge(flags) if flags else [[*ModelRegistry.get_supported_archs()], [*CONFIG_MAPPING]]
        )
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    answer_questions(sys.argv[1])
