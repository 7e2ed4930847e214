"""Tasks on transformers run in batches, and get the results that lm-eval gets singly."""

import random

import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from quant_pipeline.errors import Unavailable
from quant_pipeline.tasks.batch_sizes import BatchSizes
from quant_pipeline.tasks.batches import BatchedLM
from tests.tiny_models import build_tiny_model

PROMPTS = ["".join(random.Random(n).choices("etaoinshr", k=3 + 2 * n)) for n in range(6)]
CHOICES = [
    Instance("loglikelihood", {}, (prompt, "an" * (1 + n % 2)), n)
    for n, prompt in enumerate(PROMPTS)
]


def questions(*until):
    settings = {"until": [*until], "max_gen_toks": 5}
    return [Instance("generate_until", {}, (prompt, settings), 0) for prompt in PROMPTS]


def load(architecture, folder, max_rows=None):
    """Return lm-eval's own model, ours, and a list that gets the size of each of their batches."""
    build_tiny_model(architecture, folder, torch.float32)
    model, rows = AutoModelForCausalLM.from_pretrained(folder), []

    def record(_, inputs):
        rows.append(len(inputs[0]))
        if max_rows is not None and rows[-1] > max_rows:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    model.get_input_embeddings().register_forward_pre_hook(record)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    batched = BatchedLM(model, tokenizer, BatchSizes(model, folder))
    return HFLM(model, tokenizer=tokenizer), batched, rows


def log_likelihoods(model):
    return [value for value, _ in model.loglikelihood(CHOICES)]


@pytest.mark.parametrize(("max_rows", "size"), [(None, 6), (5, 4)])
def test_a_batch_gets_the_same_results_and_shrinks_to_fit(max_rows, size, tmp_path):
    single, batched, rows = load("llama", tmp_path, max_rows)
    expected = single.generate_until(questions("\n")), pytest.approx(log_likelihoods(single), 1e-5)
    for ask, answer in zip(
        (lambda: batched.generate_until(questions("\n")), lambda: log_likelihoods(batched)),
        expected,
        strict=True,
    ):
        rows.clear()
        assert ask() == answer and size in rows and 1 not in rows


def test_each_row_stops_at_its_own_special_token(tmp_path):
    single, batched, _ = load("llama", tmp_path)
    single.model.generation_config.eos_token_id = None

    def say_start_after_three_tokens(_, inputs, logits):
        steps.append(None)
        # The last row has the shortest prompt. Every other row says "a" to the end.
        logits[..., single.tok_encode("a")[-1]] = 1e3
        logits[-1, :, single.tokenizer.bos_token_id] = 2e3 * (len(steps) == 4)

    steps = []
    single.model.lm_head.register_forward_hook(say_start_after_three_tokens)
    assert batched.generate_until(questions("<s>")) == ["aaa", *["aaaaa"] * 5]


def test_a_model_that_padding_would_change_generates_singly(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(build_tiny_model("deepseek_v4", tmp_path))
    sizes = BatchSizes(model, tmp_path)
    assert sizes.for_generating(8) == 1 < sizes.for_scoring(8)


def test_a_request_that_never_fits_is_explained(tmp_path):
    _, batched, _ = load("llama", tmp_path, max_rows=0)
    with pytest.raises(Unavailable, match="Score on a server"):
        batched.loglikelihood(CHOICES)
