"""Limits, and the reading of engines' logs."""

import math
import re
from dataclasses import replace

import pytest
import torch

from quant_pipeline.formats import FORMATS
from quant_pipeline.loadtest.agreement import Agreement
from quant_pipeline.loadtest.checks import check_answers, check_load, check_quality
from quant_pipeline.schema.request import Request
from quant_pipeline.serving.load_client import LoadFigures
from quant_pipeline.serving.logs import (
    EngineFailure,
    explain_failure,
    find_misreadings,
    weight_only_notice,
)

LEVEL = LoadFigures(4, 16, 0, None, 50.0, 90.0, 10.0, 20.0, 400.0)


def request(format="nvfp4", **options):
    return Request(model="m", revision="r", format=format, **options)


@pytest.mark.parametrize(
    ("asked", "kl", "nearest", "expected"),
    [
        (request("fp8"), 0.14, 1, []),
        (request("mxfp8"), 0.16, 1, ["error quality-limit"]),
        (request(), 0.19, 1, []),
        (request(), 0.21, 1, ["warning quality-limit"]),
        (request("int4_awq"), 1.51, 2, ["error quality-limit"]),
        (request(max_kl=0.5), 0.4, 1, []),
        (request(max_kl=0.1), 0.11, 1, ["error quality-limit"]),
        (request(), 0.119, 0.1, []),
        (request(), 0.121, 0.1, ["error beats-nearest"]),
        (request(), math.nan, 0.1, ["error quality-limit", "error beats-nearest"]),
    ],
)
def test_quality_limits(asked, kl, nearest, expected):
    assert [
        f"{f.severity} {f.rule}" for f in check_quality(asked, FORMATS[asked.format], kl, nearest)
    ] == expected


@pytest.mark.parametrize(
    ("option", "met", "broken"),
    [("max_first_token_ms", 90, 89), ("max_token_ms", 20, 19), ("min_tokens_per_second", 400, 401)],
)
def test_load_limits(option, met, broken):
    levels = [replace(LEVEL, concurrency=1, tokens_per_second=100.0), LEVEL]
    assert not check_load("vllm", request(**{option: met}), levels)
    findings = check_load("vllm", request(**{option: broken}), levels)
    assert {(f.rule, f.severity) for f in findings} == {("load-limit", "error")}


def test_errors_and_unmeasured_limits_fail():
    assert check_load("vllm", request(), [replace(LEVEL, errors=1, first_error="status 500")])
    assert check_load("vllm", request(max_token_ms=5), [replace(LEVEL, token_p99_ms=None)])


def test_one_repeated_token_fails_unless_the_original_repeats_too():
    stuck, varied = [[7, 7, 7], [9, 9, 9]], [[1, 2, 3], [4, 5, 6]]
    assert check_answers("vllm", stuck, varied)
    assert not check_answers("vllm", stuck, stuck)
    assert not check_answers("vllm", varied, varied)


def test_an_engine_that_gives_nan_does_not_agree():
    plan = torch.tensor([0.1, 0.2, 0.3])
    assert Agreement.from_tokens("kl", plan, plan, plan).holds
    assert not Agreement.from_tokens("kl", plan, plan * math.nan, plan * math.nan).holds


@pytest.mark.parametrize(
    ("line", "rules"),
    [
        ("Parameter model.layers.0.weight_scale not found in params_dict", ["scales-consumed"]),
        ("Using KV cache scaling factor 1.0 for fp8_e4m3.", ["scales-consumed"]),
        ("w1_weight_scale_2 must match w3_weight_scale_2.", ["fused-agree"]),
        ("Checkpoint does not provide a q scaling factor. Setting it to k_scale.", []),
    ],
)
def test_warnings_that_mean_a_misreading(line, rules):
    assert [f.rule for f in find_misreadings("vllm", f"INFO ready\nWARNING {line}\n")] == rules


def test_a_weight_only_fallback_is_noticed():
    assert weight_only_notice("Weight-only FP4 compression will be used leveraging the Marlin")
    assert not weight_only_notice("Using the CUTLASS kernel for NVFP4")


def test_vllms_fallback_to_unquantized_inputs_is_noticed():
    assert weight_only_notice("WARNING Marlin runs QuantKey(f8e4m3fn) activations as unquantized.")


def test_a_cache_scale_that_really_is_one_is_no_misreading():
    log = "WARNING Using KV cache scaling factor 1.0 for fp8_e4m3."
    assert not find_misreadings("vllm", log, has_unit_cache_scale=True)


@pytest.mark.parametrize(
    ("status", "log", "rule", "quoted"),
    [
        (
            1,
            "ValueError: bad head\nWARNING ImportError: no flash_attn",
            "first-forward",
            "bad head",
        ),
        (1, "WARNING RuntimeError: size mismatch, retrying\nstopped", "first-forward", "stopped"),
        (137, "INFO loading\nWARNING OSError: no cache", "resources", ""),
        (1, "RuntimeError: CUDA error: unspecified launch failure", "resources", "CUDA error"),
    ],
)
def test_a_crash_is_put_down_to_its_cause(status, log, rule, quoted):
    finding = explain_failure("vllm", EngineFailure(f"it exited with status {status}", log))
    assert finding.rule == rule and quoted in finding.message
    assert not re.search("flash_attn|retrying|no cache", finding.message)
