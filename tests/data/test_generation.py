import shutil
from types import SimpleNamespace

import psutil
import pytest
import torch

from quant_pipeline.data.dataset import refuse_oversized_generation
from quant_pipeline.data.generation import TOP_K
from quant_pipeline.errors import Refusal, Unavailable
from quant_pipeline.schema.request import Options
from tests.data.helpers import stories, write_jsonl
from tests.tiny_models import build_tiny_model


def test_the_text_is_seeded_varied_and_unpadded(build, tokenizer):
    outcome, parts = build("self", samples=8, length=160)
    torch.manual_seed(123)
    assert build("self", samples=8, length=160)[1] == parts
    assert outcome.passed
    sequences = [ids for part in parts.values() for ids in part]
    assert len({tuple(ids[:64]) for ids in sequences}) == 16
    assert all(tokenizer.pad_token_id not in ids for ids in sequences)
    assert sum("user: " in tokenizer.decode(ids) for ids in sequences) > 0
    assert not all(tokenizer.decode(ids).startswith("<s>user: ") for ids in sequences)


def test_the_text_is_the_model_s_own(build, model):
    from transformers import AutoModelForCausalLM

    ids = torch.tensor(build("self", length=32)[1]["calibration"])
    logits = AutoModelForCausalLM.from_pretrained(model)(ids).logits[:, 23:-1]
    ranks = (logits > logits.gather(2, ids[:, 24:, None])).sum(-1)
    # Random ids would rank this high one time in six.
    assert (ranks <= TOP_K).float().mean() > 0.8


@pytest.mark.parametrize("architecture", ["qwen3_5_multimodal", "mixtral", "gemma3"])
def test_other_kinds_of_cache_and_dtype(build, tmp_path, architecture):
    model = build_tiny_model(architecture, tmp_path / "model", dtype=torch.float16)
    outcome, _ = build("self", model=model, length=24)
    assert outcome.passed
    assert outcome.facts["tokens"] == 4 * 24


AGENT = """{% if tools %}[tools]{{ tools[0].function.name }}{% endif %}
{%- for m in messages %}[{{ m.role }}]{{ m.reasoning_content or "" }}{{ m.content }}
{%- for call in m.tool_calls or [] %}[call]{{ call.function.name }}{% endfor %}{% endfor %}
{%- if add_generation_prompt %}[assistant]{{ "[think]" if enable_thinking }}{% endif %}"""


def test_a_model_that_reasons_and_calls_tools_writes_whole_sequences(
    build, model, tokenizer, tmp_path
):
    from transformers import AutoModelForCausalLM

    agent = shutil.copytree(model, tmp_path / "agent")
    (agent / "chat_template.jinja").write_text(AGENT)
    ids = torch.tensor(build("self", model=agent, samples=8, length=400)[1]["calibration"])
    texts = tokenizer.batch_decode(ids)
    assert any("[think]" in text for text in texts)
    assert any("I should call" in text and "[call]" in text and "[tool]" in text for text in texts)
    assert any("[tools]" in text and "[call]" not in text for text in texts)
    # Were they joined from passages, the later tokens would not follow from all of the earlier.
    logits = AutoModelForCausalLM.from_pretrained(model)(ids).logits[:, 300:-1]
    ranks = (logits > logits.gather(2, ids[:, 301:, None])).sum(-1)
    assert (ranks <= TOP_K).float().mean(1).median() > 0.95


def test_it_mixes_with_a_file(build, tokenizer, tmp_path):
    _, parts = build(write_jsonl(tmp_path / "a.jsonl", stories(8)), "self")
    assert ["#0." in tokenizer.decode(ids) for ids in parts["calibration"]] == [True, False] * 2


@pytest.mark.parametrize(("total", "error"), [(2**21, Refusal), (2**40, Unavailable)])
def test_a_model_that_does_not_fit_is_refused_from_its_config(
    model, tmp_path, monkeypatch, total, error
):
    shutil.copy(model / "config.json", tmp_path)
    memory = SimpleNamespace(available=2**20, total=total)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    refuse_oversized_generation(Options(calibration=["a.jsonl"]), tmp_path, "cpu")
    with pytest.raises(Refusal, match="Give --calibration a file") as refused:
        refuse_oversized_generation(Options(), tmp_path, "cpu")
    assert refused.type is error
