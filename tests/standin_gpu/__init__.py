"""GPUs that compute on the CPU, and object where CUDA would. No test on them is a GPU run.

Within a test's own process:

    with standin_gpu.machine():
        x = torch.ones(8, device="cuda:0")
        with standin_gpu.recording() as events:
            x.sum().item()
    assert (events.launches, events.syncs, events.problems) == (1, 1, {})

For a command and all of its child processes, run it with `variables(log)` added to its environment,
and then call `read_log(log)`. CONTRIBUTING.md says what the stand-in can and cannot show.
"""

import importlib.metadata
import os
import sys
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path

from tests.standin_gpu import ledger
from tests.standin_gpu.ledger import Machine, read_log, recording

__all__ = ["install", "machine", "read_log", "recording", "variables"]

REPOSITORY = Path(__file__).parents[2]
FUSED = "quant_pipeline.formats.fused"
# For each library, the modules whose `patches()` yield (owner, attribute, replacement).
PATCHES = {
    "torch": ("runtime", "streams", "placement", "nccl"),
    "pynvml": ("nvml",),
    "triton": ("triton_launches",),
    FUSED: ("kernels",),
}


@contextmanager
def machine(**settings):
    """Give this process stand-in GPUs, and yield all their events. See `Machine` for `settings`."""
    from unittest.mock import patch

    from tests.standin_gpu.placement import Placement

    with ExitStack() as stack:
        stack.enter_context(patch.object(ledger, "machine", Machine(**settings)))
        stack.enter_context(patch("quant_pipeline.devices.gpus._torch_lacks_cuda", lambda: False))
        for library in PATCHES.keys() & {"pynvml", FUSED, *sys.modules}:
            for owner, name, replacement in _patches(library):
                stack.enter_context(patch.object(owner, name, replacement, create=True))
        _forget_cached_answers()
        stack.callback(_forget_cached_answers)
        stack.enter_context(Placement())
        yield stack.enter_context(recording())


def variables(log, **settings):
    """The environment variables that give stand-in GPUs, and Triton, to every Python process."""
    paths = [Path(__file__).with_name("site"), REPOSITORY, REPOSITORY / ".venv-triton"]
    named = {f"STANDIN_{name.upper()}": str(value) for name, value in settings.items()}
    return named | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "STANDIN_LOG": str(log)}


def install():
    """Give this process stand-in GPUs for the rest of its life."""
    ledger.machine = Machine.from_environment()
    ledger.start_log(os.environ.get("STANDIN_LOG"))
    # The product reads torch's build from its version, so as not to import torch.
    version = importlib.metadata.version
    importlib.metadata.version = lambda name: version(name).replace("+cpu", "+cu130")
    sys.meta_path.insert(0, _PatchAfterImport())


def _forget_cached_answers():
    """transformers asks torch about GPUs once, and would give other tests the stand-in's answer."""
    module = sys.modules.get("transformers.utils.import_utils")
    for name, function in vars(module).items() if module else ():
        if ("cuda" in name or "gpu" in name) and hasattr(function, "cache_clear"):
            function.cache_clear()


def _patches(library):
    for module in PATCHES[library]:
        yield from import_module(f"{__name__}.{module}").patches()


class _PatchAfterImport:
    """Patches a library right after its import, so that a process pays only for those it uses."""

    def find_spec(self, name, path=None, target=None):
        spec = PathFinder.find_spec(name, path) if name in PATCHES else None
        if spec:
            load = spec.loader.exec_module

            def load_and_patch(module):
                load(module)
                for owner, attribute, replacement in _patches(name):
                    setattr(owner, attribute, replacement)
                if name == "torch":
                    import_module(f"{__name__}.placement").Placement().__enter__()

            spec.loader.exec_module = load_and_patch
        return spec
