"""Runs the stages once, and then finds the keys of any changed run without doing its work."""

import gc
import json
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from quant_pipeline.fs.digests import folder_digests, value_digest
from quant_pipeline.resources.gpu import GpuResource
from quant_pipeline.resources.hub import HubResource
from quant_pipeline.schema.steps import ASSETS
from quant_pipeline.stages.pipeline import run_asset
from quant_pipeline.stages.resolve import start_chain
from quant_pipeline.stages.services import Services
from quant_pipeline.store.artifacts import Store

# Later stages read the facts of these two, so they are always made. They take milliseconds.
ALWAYS_MADE = ("recipe", "task_list")


class Reached(Exception):
    """The run has got as far as it was asked to."""


class Asked(Exception):
    """The load test has asked for the original's pass."""


class Replay(Store):
    """Notes each stage's identity, and hands back what the `first` run made for that stage.

    Every stage thus sees the same files upstream, and only its own key can save it from being
    stale. The stage `redo` does its work again, into `result`.
    """

    def __init__(self, url, first=None, redo=None):
        super().__init__(url)
        self.first, self.redo, self.only_asking = first, redo, False
        self.identities, self.artifacts = {}, {}
        self.result, self.opened, self.packages = None, set(), set()

    def build(self, stage, identity, make, *more, **options):
        self.identities[stage] = identity
        if stage == "original" and self.only_asking and self.redo != stage:
            raise Asked
        if stage == self.redo:
            self.opened.clear()
            with tempfile.TemporaryDirectory() as out, noting_packages(self.packages):
                self.result = result_of(make(Path(out)), Path(out))
            raise Reached
        if self.first is None or stage in ALWAYS_MADE:
            self.artifacts[stage] = super().build(stage, identity, make, *more, **options)
        else:
            if stage == "load_test":
                self._ask_for_original(make)
            self.artifacts[stage] = self.first.artifacts[stage]
        assert self.artifacts[stage].outcome.passed, self.artifacts[stage].outcome.findings
        if stage == "release":
            raise Reached
        return self.artifacts[stage]

    def _ask_for_original(self, load_test):
        """That stage is built inside the load test, as the first thing that it does."""
        self.only_asking = True
        with suppress(Asked):
            load_test(None)

    def open(self, stage, key):
        self.opened.add(stage)
        return super().open(stage, key)

    def run(self, model, format, launchers, **options):
        self.services = Services(self, HubResource(), GpuResource(), launchers)
        # As in a recipe, --ep is allowed although the model has no experts.
        self.chain = start_chain(
            self.services, self.services.hub.resolve(str(model)), format, options, recorded=["ep"]
        )
        with suppress(Reached):
            for asset in ASSETS:
                self.chain = self.chain.extended(run_asset(self.services, self.chain, asset))
        return self

    def changed_from(self, other):
        """The stages that both runs reached, and that have another key in this one."""
        shared = self.identities.keys() & other.identities.keys()
        digest = value_digest
        return {
            one for one in shared if digest(self.identities[one]) != digest(other.identities[one])
        }


def result_of(outcome, folder):
    """All that a stage made, but for its logs, which hold times."""
    files = {name: sha for name, sha in folder_digests(folder).items() if not name.endswith(".log")}
    return files, json.dumps(outcome.facts), outcome.findings


@contextmanager
def noting_packages(packages):
    """Collects the top-level packages whose functions are called, compiled ones included."""
    modules = set()

    def note(frame, event, function):
        if event == "call":
            modules.add(frame.f_globals.get("__name__"))
        elif event == "c_call":
            modules.add(function.__module__ or type(function.__self__).__module__)

    gc.disable()  # A collection would run the finalizers of earlier tests' libraries.
    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(None)
        gc.enable()
        packages |= {str(module).partition(".")[0] for module in modules}
