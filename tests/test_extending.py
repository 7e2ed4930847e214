"""A scheme, an engine and a rule, each added as docs/architecture.md says."""

from dataclasses import replace

import pytest
from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES

from quant_pipeline.engines import vllm
from quant_pipeline.engines.engine import CONTRACTS, SERVERS
from quant_pipeline.formats import FORMATS, Format
from quant_pipeline.formats.scheme import FP8_ROWS
from quant_pipeline.inspector.files import all_rules
from quant_pipeline.preflight.rehearsal.rehearse import rehearse
from quant_pipeline.schema import rules
from tests.preflight.rehearsal.helpers import request
from tests.tiny_models import build_tiny_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build_tiny_model("llama", tmp_path_factory.mktemp("model"))


def errors(outcome):
    return [finding for finding in outcome.findings if finding.severity == "error"]


def test_a_new_row_passes_the_whole_chain(model, tmp_path, monkeypatch):
    row = Format("fp8a16", FP8_ROWS, None, preset="FP8A16", modelopt="")
    weights = PRESET_SCHEMES["FP8_DYNAMIC"]["weights"]
    monkeypatch.setitem(PRESET_SCHEMES, row.preset, {"weights": weights})
    monkeypatch.setitem(FORMATS, row.name, row)
    wanted = request(row.name, engine=["transformers", "vllm"])
    assert errors(rehearse(wanted, model, tmp_path, "cpu")) == []


def test_a_new_rule_stops_an_export_for_a_new_engine(model, tmp_path, monkeypatch):
    monkeypatch.setitem(CONTRACTS, "other", replace(vllm.CONTRACT, name="other"))
    monkeypatch.setitem(SERVERS, "other", vllm.SERVER)
    wanted = request("fp8", method="rtn", engine=["other"])
    assert errors(rehearse(wanted, model, tmp_path, "cpu")) == []

    monkeypatch.setattr(rules, "RULES", dict(rules.RULES))
    rule = rules.Rule("has-notice", "Add it.")

    def check_notice(checkpoint):
        if not (checkpoint.folder / "NOTICE").exists():
            yield rule.error("NOTICE", "It is missing.")

    monkeypatch.setattr(all_rules, "FOR_ANY_ENGINE", (*all_rules.FOR_ANY_ENGINE, check_notice))
    assert [each.rule for each in errors(rehearse(wanted, model, tmp_path, "cpu"))] == [rule.id]
