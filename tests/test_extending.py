"""A scheme, an engine and a rule, each added as docs/architecture.md says."""

from dataclasses import replace

import pytest

from quant_pipeline import rules
from quant_pipeline.checks.files import all_rules
from quant_pipeline.engines import vllm
from quant_pipeline.engines.engine import CONTRACTS, SERVERS
from quant_pipeline.formats import FORMATS, Format
from quant_pipeline.formats.scheme import FP8_BLOCKS, FP8_ROWS, FP8_TOKENS, NVFP4
from quant_pipeline.rehearsal.rehearse import rehearse
from tests.rehearsal.helpers import request
from tests.tiny_models import build_tiny_model

FP8_GROUPS = replace(FP8_TOKENS, block=(1, 128))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build_tiny_model("llama", tmp_path_factory.mktemp("model"))


def errors(outcome):
    return [finding for finding in outcome.findings if finding.severity == "error"]


@pytest.mark.parametrize(
    ("row", "engines"),
    [
        (Format("nvfp4a16", NVFP4, preset="NVFP4A16", modelopt="w4a16_nvfp4"), ["trtllm"]),
        (Format("fp8_dynamic", FP8_ROWS, FP8_TOKENS, preset="FP8_DYNAMIC", modelopt=""), []),
        (Format("fp8_block", FP8_BLOCKS, FP8_GROUPS, preset="FP8_BLOCK", modelopt=""), []),
    ],
    ids=["weight-only", "dynamic inputs", "2-D blocks"],
)
def test_a_new_row_passes_the_whole_chain(row, engines, model, tmp_path, monkeypatch):
    monkeypatch.setitem(FORMATS, row.name, row)
    wanted = request(row.name, engine=["transformers", *engines])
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
