import json
import sys

import pytest

from quant_pipeline.errors import Refusal
from quant_pipeline.release.gates import check_gates
from quant_pipeline.schema.request import Request
from quant_pipeline.store.artifacts import Store
from quant_pipeline.watch.watchlist import load_watchlist
from tests.store.helpers import facts, release, writes
from tests.watch.conftest import watch as watch

TEXT = "org/text"


def watched_entry():
    return load_watchlist().entry_for("org/model", "fp8")


@pytest.fixture
def store(tmp_path):
    return Store(str(tmp_path / "a store; {format}"))


@pytest.fixture
def gates(watch, store):
    def check(settings, content="new", promote=False, **measured):
        entry = {"model": "org/model", "formats": "fp8", "evaluation": TEXT, **settings}
        watch(json.dumps({"models": [entry]}))
        request = Request(model="org/model", revision="r", format="fp8", promote=promote)
        checkpoint = store.build("release", {}, writes())
        found = check_gates(store, request, content, checkpoint, facts(**measured), watched_entry())
        return [(finding.rule, finding.severity) for finding in found]

    return check


def test_contract_passes_only_where_it_is_accepted(gates):
    assert gates({}, verdict="contract") == [("gate-engine-ran", "error")]
    assert gates({"accept_contract": True}, verdict="contract") == gates({}) == []


@pytest.mark.parametrize("limit", ["max_kl_increase", "max_perplexity_increase"])
def test_a_release_may_be_only_so_much_worse(gates, store, limit):
    assert gates({limit: "10%"}, kl=9) == []
    release(store, "first")
    release(store, "second", kl=0.1)
    assert gates({limit: "10%"}, kl=0.109) == []
    assert gates({limit: "10%"}, kl=0.111) == [("gate-regression", "error")]
    assert gates({limit: "10%"}, kl=0.111, promote=True) == [("gate-regression", "error")]
    assert gates({limit: "10%"}, content="first", kl=9) == []


def test_other_text_opens_the_gate_only_to_a_promotion(gates, store):
    release(store, "first")
    limit, edited = {"max_kl_increase": "10%"}, {"kl": 0.01, "scored_on": "easier text"}
    assert gates(limit, **edited) == [("gate-regression", "error")]
    assert gates(limit, promote=True, **edited) == [("gate-regression", "unchecked")]
    assert gates(limit, content="first", **edited) == [("gate-regression", "error")]


def python(code):
    return [sys.executable, "-c", f"import sys, time; {code}", "{checkpoint}/weights"]


def test_the_teams_command_decides_and_passes_once(gates, tmp_path):
    command = python("open('log', 'a').write('ran '); open(sys.argv[1]); open('mended')")
    assert gates({"command": command}) == [("gate-command", "error")]
    (tmp_path / "mended").touch()
    assert gates({"command": command}) == gates({"command": command}) == []
    assert (tmp_path / "log").read_text() == "ran ran "


def test_a_command_that_hangs_or_is_missing_fails(gates):
    hangs = {"command": python("time.sleep(600)"), "command_hours": 0.0001}
    assert gates(hangs) == gates({"command": "./absent --flag"}) == [("gate-command", "error")]


@pytest.mark.parametrize("target", ["getpid", "getppid"])
def test_a_command_that_is_stopped_has_not_passed(gates, target):
    """The command's parent is the watchdog that the gate started for it."""
    stopped = python(f"import os; os.kill(os.{target}(), 15); time.sleep(600)")
    assert gates({"command": stopped}, promote=True) == [("gate-command", "error")]


def test_a_command_cannot_alter_what_is_published(gates):
    with pytest.raises(Refusal, match="damaged"):
        gates({"command": python("open(sys.argv[1], 'a').write('x')")})


def test_the_command_runs_for_an_engine_with_a_version(watch, store):
    engine = "trtllm@1.3.0rc15"
    entry = {"model": "org/model", "formats": "fp8", "command": python("open(sys.argv[1])")}
    watch(json.dumps({"models": [entry]}))
    request = Request(model="org/model", revision="r", format="fp8", engine=[engine])
    measured = facts() | {"engines": {"trtllm": "ran"}, "layouts": {engine: "layout"}}
    checkpoint = store.build("release", {}, writes())
    assert check_gates(store, request, "new", checkpoint, measured, watched_entry()) == []


def test_a_pass_does_not_outlive_an_edit_to_the_commands_script(gates, tmp_path):
    settings = {"command": [sys.executable, "gate.py"]}
    (tmp_path / "gate.py").write_text("exit(0)")
    assert gates(settings) == []
    (tmp_path / "gate.py").write_text("exit(1)")
    assert gates(settings) == [("gate-command", "error")]
