"""The verdict of a load test in which only an engine's loader probe can run."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from quant_pipeline.engines.engine import SERVERS
from quant_pipeline.serving.launcher import Installation, Launcher

UNFILLED = {"kind": "unfilled", "subject": "w", "message": "It left w unfilled."}
WRONG = {"tensor": "model.layers.0.mlp.down_proj.weight", "index": [0, 0], "weight": 99}


@pytest.mark.parametrize(
    ("report", "verdict", "errors"),
    [
        ({}, "loaded", []),
        ({"faults": [UNFILLED]}, "failed", ["weights-kept"]),
        ({"samples": [WRONG]}, "failed", ["packed-values"]),
        # The probe can't start, or it finds the same fault in the unquantized twin.
        (None, "contract", []),
        ({"faults": [UNFILLED]}, "contract", []),
    ],
)
def test_the_probes_report_decides(exported, report, verdict, errors, tmp_path, monkeypatch):
    command = ["false"] if report is None else ["echo", "probe result:", json.dumps(report)]

    def loader(launch):
        is_judged = "quantization_config" in launch.config or verdict == "contract"
        return command if is_judged else ["echo", "probe result: {}"]

    server = replace(SERVERS["trtllm"], package="transformers", loader=loader)
    monkeypatch.setitem(SERVERS, "trtllm", server)
    monkeypatch.setattr(Installation, "serves", property(lambda _: False, lambda *_: None))
    launchers = {"trtllm": Launcher(environment=Path(sys.prefix))}
    outcome = exported("fp8").load_test(tmp_path, launchers, rehearsal=True, engine=["trtllm"])
    engine = outcome.facts["engines"]["trtllm"]
    assert engine["verdict"] == verdict
    assert [finding.rule for finding in outcome.findings if finding.severity == "error"] == errors
    assert ("could not judge" in engine.get("unverified", "")) == (verdict == "contract")
