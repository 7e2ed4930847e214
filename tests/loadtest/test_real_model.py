"""SmolLM2-135M through real servers.

With FULL_MATRIX=1 and `-s`, these print the figures in docs/engines.md.
"""

import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoTokenizer

from quant_pipeline.calibration.codes import Codes
from quant_pipeline.data.dataset import load_tokens
from quant_pipeline.devices.memory import Memory
from quant_pipeline.engines.serving import anywhere, layout_for
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import FORMATS
from quant_pipeline.hub.fetch import fetch_model, resolve_model
from quant_pipeline.loadtest import correctness
from quant_pipeline.loadtest.agreement import WEIGHTS_DISTANCE_LIMIT
from quant_pipeline.loadtest.scoring import score, weights_distance
from quant_pipeline.loadtest.simulation import simulate
from quant_pipeline.runtime.driver import run_model
from quant_pipeline.runtime.reference import Reference
from quant_pipeline.runtime.streaming import StreamedModel
from quant_pipeline.serving.embedded import capacity
from quant_pipeline.serving.launcher import Launcher, launcher_variable, parse_launcher
from tests.loadtest.exports import make_export, scale_weights
from tests.pairs import in_full_matrix

LAYER = "model.layers.15"


def _next_of(sequences, _tokens):
    return next(sequences)


@pytest.fixture(scope="module")
def source():
    return fetch_model(resolve_model("HuggingFaceTB/SmolLM2-135M-Instruct"))


@pytest.fixture(scope="module")
def tokens(source):
    """English that every installation has: the topics of Python's own help."""
    tokenizer = AutoTokenizer.from_pretrained(source)
    rows = [tokenizer.encode(" ".join(text.split())[:2000]) for _, text in sorted(topics.items())]
    return torch.tensor([row[:128] for row in rows if len(row) >= 128][:12])


@pytest.mark.slow
@pytest.mark.usefixtures("light_run")
def test_a_real_server_passes_the_export_and_fails_a_damaged_one(
    source, tokens, tmp_path, monkeypatch
):
    launchers = {"transformers": Launcher(environment=Path(sys.prefix))}
    export = make_export(source, tmp_path, "int4_awq", tokens=tokens)
    levels = [1, *in_full_matrix(4, 16)]
    healthy = export.load_test(tmp_path / "healthy", launchers, concurrency=levels)
    engine = healthy.facts["engines"]["transformers"]
    print(*engine["load"], engine["server_agreement"], sep="\n")
    assert healthy.passed
    assert engine["verdict"] == "ran"
    assert [level["concurrency"] for level in engine["load"]] == levels
    assert all(level["first_token_ms"] and level["token_ms"] for level in engine["load"])

    # With no memory for the embedded engine, only the server can find the fault.
    monkeypatch.setattr(capacity, "device_memory", lambda _: Memory(1, 0))
    damaged = export.damaged(tmp_path / "x", scale_weights(f"{LAYER}.mlp.down_proj", 16))
    outcome = damaged.load_test(tmp_path / "damaged", launchers, concurrency=[1])
    messages = [finding.message for finding in outcome.checks["agrees_with_reference"]]
    print(*messages, sep="\n")
    assert not outcome.passed
    assert any("regret" in message for message in messages), "the server's answers alone show it"


@pytest.mark.slow
@torch.no_grad()
def test_tolerances_part_healthy_engines_from_damaged_ones(source, tokens, tmp_path):
    export = make_export(source, tmp_path, "nvfp4", tokens=tokens)
    model, codes = StreamedModel(source, "cpu"), Codes(export.codes)
    held_out = load_tokens(export.dataset, "held_out")
    reference = Reference.run(model, held_out)
    plan = codes.overlay
    planned = run_model(model, held_out, plan)

    def engine(linear, factor, overlays, index):
        """The plan with one linear scaled. A factor near 1 stands for other arithmetic."""
        overlay = overlays(index)
        tensors = {
            name: weight * factor if linear in name else weight
            for name, weight in overlay.tensors.items()
        }
        return replace(overlay, tensors=tensors)

    unrounded = partial(codes.overlay, inputs_of=lambda _: None)
    original, simulated, exact = simulate(model, held_out, None, plan, unrounded)

    exact_opening = run_model(model, held_out[:1], unrounded)

    def chosen(rows):
        pairs = zip(rows, held_out, strict=True)
        return torch.cat([row[:-1].gather(1, ids[1:, None])[:, 0] for row, ids in pairs])

    cases = {
        "other arithmetic": ("layers.0.", 1 + 2**-8, plan, True),
        "weight-only kernels": ("", 1, unrounded, True),
        "down_proj x 16": (f"{LAYER}.mlp.down_proj", 16, plan, False),
        "q_proj x 16": (f"{LAYER}.self_attn.q_proj", 16, plan, False),
        "o_proj x 2": (f"{LAYER}.self_attn.o_proj", 2, plan, False),
    }
    for name, (linear, factor, overlays, healthy) in cases.items():
        stream = run_model(model, held_out, partial(engine, linear, factor, overlays))
        rows = list(model.log_probabilities(stream))
        kl = score(reference, planned, None, partial(_next_of, iter(rows))).agreement
        served = chosen(rows)
        limit = correctness.distance_from(simulated, served, False, exact).distance_limit
        prompt = correctness.compare_log_probabilities(original, simulated, served, limit)
        stream = run_model(model, held_out[:1], partial(engine, linear, factor, unrounded))
        logits = next(model.log_probabilities(stream))
        weights = weights_distance(model, exact_opening, lambda _, logits=logits: logits)
        print(name, kl, prompt, f"weights: {weights:.4f}", sep="\n  ")
        if healthy:
            assert kl.holds
            assert prompt.holds
        assert (weights <= WEIGHTS_DISTANCE_LIMIT) == healthy


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("engine", ["trtllm", "vllm", "sglang"])
def test_on_the_real_engine(engine, format, request, tmp_path):
    if not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    if not (setting := os.environ.get(launcher_variable(engine))):
        pytest.skip(f"{launcher_variable(engine)} is not set")
    gpu = "{}.{}".format(*torch.cuda.get_device_capability())
    try:
        layout = layout_for(engine, anywhere({format}, {}), {}, gpu)
    except Refusal as refusal:
        pytest.skip(refusal.cause)
    source, tokens = map(request.getfixturevalue, ("source", "tokens"))
    export = make_export(source, tmp_path, format, layout, tokens, engine=[engine], gpu=gpu)
    launchers = {engine: parse_launcher(engine, setting)}
    healthy = export.load_test(tmp_path / "healthy", launchers, "cuda:0")
    assert healthy.facts["engines"][engine]["verdict"] == "ran", healthy.findings
    damaged = export.damaged(tmp_path / "x", scale_weights(f"{LAYER}.mlp.down_proj", 16))
    outcome = damaged.load_test(tmp_path / "damaged", launchers, "cuda:0", concurrency=[1])
    assert any(finding.rule == "answers-agree" for finding in outcome.findings)
