"""What a verdict says about the parts of a request that were not tested."""

from types import SimpleNamespace

from quant_pipeline.engines.engine import parse_engine
from quant_pipeline.loadtest import verdict
from quant_pipeline.schema.findings import Outcome


def test_an_emulation_of_several_ranks_says_that_they_need_gpus(tmp_path, monkeypatch):
    monkeypatch.setattr(verdict, "best_verdict", lambda *_: ("emulated", ""))
    monkeypatch.setattr(verdict, "serve_command", lambda *_: "")
    request, model = SimpleNamespace(tp=2, ep=False), SimpleNamespace(source_bytes=1)
    setup = SimpleNamespace(request=request, model=model)
    outcome = verdict.give_verdict(parse_engine("sglang"), setup, tmp_path, None, [Outcome()])
    (finding,) = outcome.findings
    assert finding.rule == "shard-groups"
    assert finding.fix.startswith("Run again where sglang has 2 GPUs.")
