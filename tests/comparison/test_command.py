"""`compare --with`, as a user runs it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from quant_pipeline import api
from quant_pipeline.comparison import divergence
from quant_pipeline.data.dataset import load_tokens
from quant_pipeline.runtime.arithmetic import NativeArithmetic
from quant_pipeline.store.artifacts import Store
from tests import standin_gpu
from tests.assets.helpers import invoke, json_lines
from tests.inspector.helpers import Checkpoint
from tests.integer_layouts import publish
from tests.loadtest.exports import make_export
from tests.local_tasks import forked_workers as forked_workers
from tests.local_tasks import write_tasks
from tests.tiny_models import build_tiny_model


@torch.no_grad()
def kl_by_transformers(source, checkpoint, text):
    tokenizer, lines = AutoTokenizer.from_pretrained(source), text.read_text().splitlines()[:6]
    tokens = torch.tensor([tokenizer(json.loads(line)["text"]).input_ids[:48] for line in lines])
    with NativeArithmetic():
        expected, actual = (
            AutoModelForCausalLM.from_pretrained(folder)(tokens).logits[:, :-1].float()
            for folder in (source, checkpoint)
        )
    expected, actual = expected.log_softmax(-1), actual.log_softmax(-1)
    return (expected.exp() * (expected - actual)).sum(-1).mean().item()


def changed(checkpoint, folder):
    return Checkpoint(shutil.copytree(checkpoint, folder), checkpoint)


@pytest.mark.parametrize(
    ("format", "options"),
    [("int4_awq", {}), ("fp8", {"kv_cache": "fp8", "layer": ["lm_head=fp8"]})],
)
def test_the_kl_is_what_a_bare_from_pretrained_gives(
    compare, model, text, tmp_path, monkeypatch, format, options
):
    monkeypatch.setattr(divergence, "POSITIONS", 20)
    export = make_export(model, tmp_path, format, **options).checkpoint
    (row,) = compare(export).values()
    assert row["kl"] == pytest.approx(kl_by_transformers(model, export, text), rel=0.03)
    assert (row["checkpoint"], row["tokens"], row["documents"]) == (str(export), 6 * 47, 6)
    assert row["kv_cache"] == options.get("kv_cache")


def test_checkpoints_are_ranked_and_ties_are_named(compare, model, others):
    rows = compare(*others.values(), others["awq"], model)
    assert [*rows][:2] == [model.name, "int8"] and len(rows) == 4
    assert rows[model.name]["kl"] == 0 and rows["gptq"]["bytes"] < rows["int8"]["bytes"]
    against = rows["gptq"]["against"]
    worse, same = (against[str(others[name])]["kl"] for name in ("int8", "awq"))
    assert worse["distinguishable"] and worse["interval"][0] > 0
    assert same == {"difference": 0, "interval": [0, 0], "distinguishable": False}

    printed = compare(*others.values(), rows=False).stdout
    assert "This data can't tell apart #2 and #3." in printed and printed.count("worse") >= 2
    page = Path(printed.rpartition("Report: ")[2].strip()).read_text()
    assert str(others["awq"]) in page and "data:image/svg" in page


def test_the_python_api_returns_the_rows(compare, model, text, others, tmp_path):
    options = api.Options(evaluation=text, samples=6, length=48, device="cpu")
    rows = api.compare(model, [others["awq"]], options, store=tmp_path / "store")
    assert rows == [*compare(others["awq"]).values()]
    with pytest.raises(api.Refusal, match="--method has no effect"):
        api.compare(model, [others["awq"]], api.Options(method="rtn"))


def test_only_what_is_new_is_run(compare, others, tmp_path):
    def runs(*checkpoints):
        said = compare(*checkpoints, rows=False).stderr.splitlines()
        return [Path(line.partition("running ")[2]).name for line in said if "running " in line]

    copy = changed(others["gptq"], tmp_path / "copy")
    assert runs(others["gptq"]) == ["the original", "gptq"]
    assert runs(others["gptq"], copy.folder, others["int8"]) == ["int8"]
    with copy.json() as config:
        config["rms_norm_eps"] *= 10
    assert runs(copy.folder) == ["copy"]


def test_a_broken_checkpoint_is_last_and_its_name_stays_text(compare, others, tmp_path):
    broken = changed(others["gptq"], tmp_path / "<b>[red]x")
    with broken.tensors() as tensors:
        tensors["model.layers.0.mlp.up_proj.scales"][0, 0] = torch.nan
    _, last = compare(broken.folder, others["int8"]).values()
    assert last["kl"] is None and "NaN" in last["notes"][0]
    assert "&lt;b&gt;[red]x" in Path(last["report"]).read_text()
    assert "<b>[red]x" in compare(broken.folder, rows=False).stdout


def test_windows_of_one_document_count_once(compare, others, text, tmp_path):
    def documents(count):
        lines = [json.loads(line)["text"] for line in text.read_text().splitlines()]
        rows = [json.dumps({"text": "".join(lines[first::count])}) for first in range(count)]
        (file := tmp_path / f"{count}.jsonl").write_text("\n".join(rows))
        (row,) = compare(others["gptq"], more=["--evaluation", file]).values()
        assert row["tokens"] == 6 * 47
        return row["documents"], any("one document" in said for said in row["warnings"])

    assert documents(2) == (2, False) and documents(1) == (6, True)


@pytest.mark.parametrize(
    ("changes", "more", "words"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, [], "quant_method is 'hqq'"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, [], "3 bits"),
        ({"quantization_config": {"quant_method": "gptq"}}, [], "schema of the gptq layout"),
        ({"vocab_size": 999}, [], "vocabulary of 999"),
        ({}, ["--with", "./nowhere"], "There is no folder"),
        ({}, ["--engine", "vllm"], "--engine is set, but no task is"),
        ({}, ["--no-task-chat"], "--no-task-chat is set, but no task is"),
        ({}, ["--length", 100_000], "doesn't fill one sequence"),
    ],
)
def test_refusals_come_before_any_model_runs(compare, others, tmp_path, changes, more, words):
    other = changed(others["gptq"], tmp_path / "other")
    with other.json() as config:
        config |= changes
    done = compare(others["awq"], other.folder, more=more, rows=False)
    assert done.exit_code == 2 and words in done.stderr and "running" not in done.stderr


@pytest.mark.slow
def test_gpu_memory_grows_with_neither_depth_nor_checkpoints(compare, tmp_path):
    def peak(depth, layouts):
        folder = tmp_path / f"{depth}-{len(layouts)}"
        source = build_tiny_model("qwen3_moe", folder / "source", num_hidden_layers=depth)
        for layout in layouts:
            publish(source, folder / layout, layout, symmetric=False, act_order=layout != "awq")
        more = ["--device", "cuda:1", "--store", folder / "store"]
        with standin_gpu.machine() as events:
            rows = compare(*(folder / layout for layout in layouts), more=more, source=source)
            peaks = dict(standin_gpu.ledger.machine.peak)
        assert events.problems == {} and not peaks.get(0)
        assert all(0 < row["kl"] < 1 for row in rows.values())
        return peaks[1]

    shallow = peak(2, ["gptq"])
    assert peak(6, ["gptq"]) < 1.02 * shallow
    assert peak(2, ["gptq", "awq", "compressed-tensors"]) < 1.02 * shallow


@pytest.mark.slow
@pytest.mark.usefixtures("light_run")
def test_a_release_is_scored_again_and_its_overlap_is_named(compare, model, text, others, tmp_path):
    words = ["--format", "nvfp4", "--method", "rtn", "--samples", 4, "--length", 48, "--json"]
    store = Store(str(tmp_path / "store"))
    done = invoke("run", model, "--calibration", text, *words, "--store", store.url)
    assert json_lines(done.stdout)[0]["status"] == "published"
    _, ours = compare(others["int8"]).values()
    assert ours["format"] == "nvfp4" and "calibrated on 4 of the 6" in ours["notes"][0]
    shutil.rmtree(ours["checkpoint"])
    (row,) = compare(others["int8"]).values()
    assert "The nvfp4 release is left out" in row["warnings"][0]


@pytest.mark.slow
def test_generated_evaluation_data_is_not_the_calibration_data(model, others, tmp_path):
    sizes = ["--samples", 2, "--length", 32, "--device", "cpu", "--json"]
    store = Store(str(tmp_path))
    done = invoke("compare", model, "--with", others["awq"], *sizes, "--store", store.url)
    assert json_lines(done.stdout)[0]["documents"] == 2
    (key,) = store.keys("dataset")
    scored = load_tokens(store.open("dataset", key).folder, "held_out")
    opening = AutoTokenizer.from_pretrained(model).decode(scored[0, :16])
    (shown,) = json_lines(invoke("data", "self", "--model", model, *sizes).stdout)
    assert not any(example.startswith(opening) for example in shown["examples"])


@pytest.mark.slow
@pytest.mark.usefixtures("forked_workers")
def test_tasks_are_scored_only_where_the_engine_reads_the_files(compare, model, others, tmp_path):
    unscaled = make_export(model, tmp_path, "fp8", "modelopt").checkpoint
    more = [
        "--task",
        "letters",
        "--no-task-chat",
        "--task-path",
        write_tasks(tmp_path / "tasks", model),
    ]
    more += ["--no-task-chat", "--engine", "transformers"]
    wrecked = changed(others["gptq"], tmp_path / "wrecked")
    with wrecked.tensors() as tensors:
        tensors["model.norm.weight"] *= -1
    rows = compare(others["int8"], wrecked.folder, unscaled, more=more)
    score = rows["int8"]["tasks"]["letters"]
    assert score["original"] > 0.8 and score["recovery"] > 0.9
    gap = rows["wrecked"]["against"][str(others["int8"])]["tasks"]["letters"]
    assert gap["distinguishable"] and gap["difference"] < -0.5
    assert not rows[unscaled.name]["tasks"] and "no task scores" in rows[unscaled.name]["notes"][0]
    assert "letters: acc on 60 items" in compare(others["int8"], more=more, rows=False).stdout


@pytest.mark.slow
@pytest.mark.usefixtures("forked_workers")
def test_what_would_stop_a_task_is_found_before_any_model_runs(compare, model, others, tmp_path):
    more = ["--task", "letters", "--task-path", write_tasks(tmp_path / "tasks", model, 4)]
    more += ["--engine", "transformers"]
    for mistake, words in (
        (["--context", 1_000_000], "longer than this model's"),
        (["--original-tp", 3], "do not divide among 3 ranks"),
        (["--engine-arg", "--enforce-eager"], "which engine --engine-arg"),
    ):
        done = compare(others["gptq"], more=more + mistake, rows=False)
        assert done.exit_code == 2 and words in done.stderr and "running" not in done.stderr
    bare, plain = (shutil.copytree(others["awq"], tmp_path / name) for name in ("bare", "plain"))
    for file in (*bare.glob("tokenizer*"), plain / "chat_template.jinja"):
        file.unlink()
    rows = compare(others["gptq"], bare, plain, more=more)
    assert rows["gptq"]["tasks"] and "tokenizer can't be used" in rows["bare"]["notes"][-1]
    assert "needs --no-task-chat" in rows["plain"]["notes"][-1]
    assert "Prompts use the chat template" in Path(rows["gptq"]["report"]).read_text()


def test_a_checkpoint_of_another_model_is_named_as_one(compare, others, tmp_path):
    rows = compare(
        others["gptq"], build_tiny_model("llama", tmp_path / "deep", num_hidden_layers=3)
    )
    assert not rows["gptq"]["notes"]
    assert rows["deep"]["notes"] == [
        "It is not a quantization of this model: its number of layers is 3, not 2."
    ]
