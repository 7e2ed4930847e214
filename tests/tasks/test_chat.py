"""Tasks are put to a chat model as its users would put them."""

import json

import pytest

from quant_pipeline.tasks.decoding import sampling_settings
from tests.local_tasks import forked_workers as forked_workers
from tests.local_tasks import write_tasks
from tests.scripted_model import build_reasoning_model
from tests.tasks.by_hand import lm_eval_scores, means, scored_items, write_generating_task
from tests.tiny_models import build_tiny_model


@pytest.mark.parametrize(
    ("config", "must_sample", "expected"),
    [
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, False, (0.6, 20)),
        ({"temperature": 0.7, "top_k": -1}, False, (0.7, 0)),
        ({"do_sample": True}, False, (1, 0)),
        ({"do_sample": False, "temperature": 0.6}, False, None),
        ({"do_sample": True, "temperature": 0}, False, None),
        ({"repetition_penalty": 1.1}, False, None),
        ({}, True, (1, 0)),
    ],
)
def test_a_model_samples_as_its_generation_config_says(config, must_sample, expected, tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    settings = sampling_settings(tmp_path, must_sample)
    assert ((settings["temperature"], settings["top_k"]) if settings else None) == expected


@pytest.mark.slow
@pytest.mark.usefixtures("forked_workers")
def test_scores_with_the_template_are_those_of_lm_eval_by_hand(tmp_path):
    model = build_tiny_model("llama", tmp_path / "model", "float32")
    tasks = write_generating_task(write_tasks(tmp_path / "tasks", model, items=20), "sums")
    ours = means(scored_items(model, tasks, "letters,sums", tmp_path / "chat"))
    words = ["--model", "hf", "--model_args", f"pretrained={model}", "--device", "cpu"]
    words += ["--apply_chat_template", "--tasks", tasks / "letters.yaml", tasks / "sums.yaml"]
    assert ours == pytest.approx(lm_eval_scores(tmp_path / "theirs", *words), abs=1e-9)
    # The answers of `letters` are the model's own, to prompts without the template.
    plain = means(scored_items(model, tasks, "letters", tmp_path / "plain", task_chat=False))
    assert ours["letters"] < plain["letters"] == pytest.approx(0.9)


@pytest.mark.slow
@pytest.mark.usefixtures("forked_workers")
def test_reasoning_is_not_scored_capped_or_stopped_as_an_answer_is(tmp_path):
    model = build_reasoning_model(tmp_path / "model")
    tasks = write_generating_task(tmp_path / "tasks", "sums", hashed=False, max_gen_toks=2)
    assert means(scored_items(model, tasks, "sums", tmp_path / "out")) == {"sums": 1}
