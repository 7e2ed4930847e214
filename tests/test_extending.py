"""A format, an engine and a rule, each added as docs/architecture.md says."""

from dataclasses import replace

import pytest

from quant_pipeline import rules
from quant_pipeline.checks.files import all_rules
from quant_pipeline.engines import vllm
from quant_pipeline.engines.engine import CONTRACTS, SERVERS
from quant_pipeline.formats import FORMATS
from quant_pipeline.formats.format import E2M1, Format, Names
from quant_pipeline.rehearsal.rehearse import rehearse
from tests.rehearsal.helpers import request
from tests.tiny_models import build_tiny_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build_tiny_model("llama", tmp_path_factory.mktemp("model"))


def errors(outcome):
    return [finding for finding in outcome.findings if finding.severity == "error"]


def test_a_new_format_passes_the_whole_chain_in_both_layouts(model, tmp_path, monkeypatch):
    names = Names("NVFP4A16", "nvfp4-pack-quantized", "w4a16_nvfp4", variant_of="nvfp4")
    weight_only = Format("nvfp4a16", E2M1, 16, "e4m3", True, None, "fp8", names)
    monkeypatch.setitem(FORMATS, weight_only.name, weight_only)

    wanted = request(weight_only.name, engine=["transformers", "trtllm"])
    assert errors(rehearse(wanted, model, tmp_path, "cpu")) == []


def test_a_new_rule_stops_an_export_for_a_new_engine(model, tmp_path, monkeypatch):
    monkeypatch.setitem(CONTRACTS, "other", replace(vllm.CONTRACT, name="other"))
    monkeypatch.setitem(SERVERS, "other", vllm.SERVER)
    wanted = request("fp8", method="rtn", engine=["other"])
    assert errors(rehearse(wanted, model, tmp_path, "cpu")) == []

    monkeypatch.setattr(rules, "RULES", dict(rules.RULES))
    rule = rules.Rule("has-notice", "No notice", "NOTICE is there.", "Add it.", "`check`", "")

    def check_notice(checkpoint):
        if not (checkpoint.folder / "NOTICE").exists():
            yield rule.error("NOTICE", "It is missing.")

    monkeypatch.setattr(all_rules, "FOR_ANY_ENGINE", (*all_rules.FOR_ANY_ENGINE, check_notice))
    assert [each.rule for each in errors(rehearse(wanted, model, tmp_path, "cpu"))] == [rule.id]
