"""Made-up facts in the stages' shapes. test_real_run.py holds the report to the real ones."""

import pytest

from quant_pipeline.schema.findings import Finding, Outcome
from quant_pipeline.schema.request import Request

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>'


@pytest.fixture
def request_():
    return Request(
        model="org/model",
        revision="a" * 40,
        format="nvfp4",
        bits=5.5,
        samples=16,
        length=512,
        calibration=["/home/someone/private/texts.jsonl"],
    )


@pytest.fixture
def facts():
    level = {"first_token_p99_ms": 90.0, "token_ms": 20.0, "token_p99_ms": 30.0, "errors": 0}
    load = [
        level
        | {"concurrency": n, "first_token_ms": 40.0 + n, "tokens_per_second": 45.0 * n}
        | {"requests": 2 * n}
        for n in (1, 4, 16)
    ]
    transformers = {
        "verdict": "ran",
        "layout": "compressed-tensors",
        "version": "5.1.0",
        "dtype": "bfloat16",
        "failing_dtypes": {"float32": "expected <BFloat16> | got Float"},
        "serve_command": "transformers serve CHECKPOINT",
        "load": load,
        "samples": [{"prompt": "Why?", "original": "Because.", "quantized": MARKUP}],
    }
    trtllm = {
        "verdict": "contract",
        "layout": "modelopt",
        "version": None,
        "serve_command": "trtllm-serve CHECKPOINT",
        "unverified": "The files carry a workaround that has not run.",
    }
    quality = {"kl": 0.1234, "kl_p99": 1.5, "top1_agreement": 0.825}
    return {
        "dataset": {"sequences": {"held_out": 8}, "digest": "d" * 64, "examples": ["Private"]},
        "search": {
            "formats": {"nvfp4": 0.7, "fp8": 0.3},
            "groups": [
                {"layer": layer, "format": format, "weights": 10 + layer}
                for layer in range(4)
                for format in ("nvfp4", "fp8", "source")[: 1 + layer]
            ],
            "curve": {
                "predicted": [{"bits": 4.5, "kl": 0.3}, {"bits": 8.0, "kl": 0.02}],
                "measured": [{"bits": 5.49, "kl": 0.12, "label": "chosen"}],
            },
        },
        "export": {"bits": 5.49, "bytes": 130_000_000, "source_bytes": 270_000_000},
        "load_test": {
            "quality": quality | {"perplexity": 21.5, "original_perplexity": 19.0},
            "quality_from": "transformers",
            "nearest_kl": 0.2,
            "layer_error": [0.02, 0.05, 0.06, 0.1],
            "engines": {"transformers": transformers, "trtllm": trtllm},
        },
    }


@pytest.fixture
def outcomes(facts):
    warning = Finding("enough-real-tokens", "warning", MARKUP, MARKUP, MARKUP)
    checks = {"dataset": {"enough_real_tokens": [warning], "no_overlap": []}}
    return {stage: Outcome(own, checks.get(stage, {})) for stage, own in facts.items()}
