"""Recognizing a speculating server's arguments, and judging what it accepted."""

import pytest

from quant_pipeline.engines.engine import SERVERS
from quant_pipeline.errors import Refusal
from quant_pipeline.loadtest.speculation import Speculated, check_acceptance
from quant_pipeline.preflight.mistakes import refuse_speculation_without_mtp
from quant_pipeline.schema.deployment import Deployment
from quant_pipeline.schema.request import Request
from tests.tiny_models import build_tiny_model


@pytest.mark.parametrize(
    ("engine", "typed", "is_on"),
    [
        ("vllm", "--spec-method mtp --spec-tokens 2", True),
        ("vllm", '-sc {"num_speculative_tokens":2,"method":"qwen3_next_mtp"}', True),
        ("vllm", "--speculative-config.method=mtp", True),
        ("vllm", '--speculative-config {"method": "ngram"} --chat-template mtp.jinja', False),
        ("sglang", "--speculative-algorithm NEXTN", True),
        ("sglang", "--speculative-algo=eagle --speculative-num-steps 3", True),
        ("sglang", "--speculative-algorithm EAGLE --speculative-draft-model-path other", False),
        ("sglang", "--speculative-algorithm NGRAM", False),
    ],
)
def test_the_engines_own_flags_are_recognized(engine, typed, is_on):
    words = Deployment(engine_arg=[typed]).engine_words(engine)
    assert SERVERS[engine].drafts_with_mtp(words) == is_on


def test_they_are_refused_for_a_model_without_an_mtp_layer(tmp_path):
    options = {"format": "fp8", "engine": ["vllm"], "engine_arg": ["--spec-method mtp"]}
    request = Request(model="m", revision="r", **options)
    refuse_speculation_without_mtp(request, build_tiny_model("qwen3_5_multimodal", tmp_path / "a"))
    with pytest.raises(Refusal, match="has none"):
        refuse_speculation_without_mtp(request, build_tiny_model("llama", tmp_path / "b"))


@pytest.mark.parametrize(
    ("drafts", "accepted", "severities"),
    [(600, 420, []), (600, 12, ["error"]), (4, 0, []), (0, 0, ["unchecked"])],
)
def test_a_server_that_accepts_far_less_than_expected_fails(drafts, accepted, severities):
    findings = check_acceptance("vllm", Speculated(drafts, accepted, None), expected=0.8)
    assert [finding.severity for finding in findings] == severities
