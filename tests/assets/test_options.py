from pathlib import Path

import pytest

from quant_pipeline.errors import Refusal
from quant_pipeline.hub.fetch import ModelRef
from quant_pipeline.schema.request import Options, parse_formats, parse_options
from quant_pipeline.stages.resolve import continue_request, pin_model
from quant_pipeline.watch.recipes import freeze_request, with_watched_revision
from quant_pipeline.watch.watchlist import load_watchlist

MODEL = ModelRef("org/model", "0" * 40)


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("engine", "VLLM, trtllm@1.3.0rc15,vllm", ["vllm", "trtllm@1.3.0rc15"]),
        ("engine", ("vllm", "sglang,trtllm"), ["vllm", "sglang", "trtllm"]),
        ("calibration", "~/a,b.jsonl", [str(Path.home() / "a,b.jsonl")]),
        ("calibration", ["Self", "org/data"], ["self", "org/data"]),
        ("evaluation", "~/held.txt", str(Path.home() / "held.txt")),
        ("method", "GPTQ", "gptq"),
        ("kv_cache", "FP8", "fp8"),
        ("device", "CUDA", "cuda:0"),
        ("device", "CUDA:1, cuda:00", "cuda:1,cuda:0"),
        ("device", ["cpu", "cpu"], "cpu,cpu"),
        ("gpu", 9.0, "9.0"),
        ("concurrency", "1, 8", [1, 8]),
        ("concurrency", 4, [4]),
        ("bits", "5.5", 5.5),
    ],
)
def test_options_are_read_as_people_type_them(name, typed, meant):
    assert getattr(parse_options({name: typed}), name) == meant


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"samples": 0}, "--samples can't be 0"),
        ({"samples": "many"}, "--samples can't be 'many'"),
        ({"samples": 10**9}, "less than or equal to 65536"),
        ({"length": 1}, "--length"),
        ({"bits": "nan"}, "--bits"),
        ({"max_kl": -1}, "--max-kl"),
        ({"bits": 5, "max_kl": 0.1}, "only one can be given"),
        ({"rotate": 48}, "power of two"),
        ({"tp": 0}, "--tp"),
        ({"device": "gpu"}, "auto, cpu or cuda:N"),
        ({"device": "cpu,cuda:0"}, "mixes the CPU with GPUs"),
        ({"device": "cuda:1,cuda:1"}, "a GPU twice"),
        ({"method": "awq"}, "'best' or 'max'"),
        ({"engine": ""}, "--engine"),
        ({"calibration": " "}, "should name a source"),
        ({"concurrency": "1,0"}, "--concurrency"),
        ({"smaples": 4}, "Did you mean samples?"),
    ],
)
def test_a_bad_option_is_refused_by_name(given, said):
    with pytest.raises(Refusal) as refusal:
        parse_options(given)
    assert said in str(refusal.value)


def test_a_password_in_a_url_is_refused_without_being_repeated():
    with pytest.raises(Refusal) as refusal:
        parse_options({"calibration": "s3://key:hunter/2@bucket/text.jsonl"})
    assert "hunter" not in str(refusal.value)


def test_a_watched_model_takes_its_options_and_revision_from_the_list(tmp_path, monkeypatch):
    entry = "{model: org/model@v2, format: fp8, method: rtn, tp: 2}"
    (tmp_path / "watch.yaml").write_text(f"models: [{entry}]")
    monkeypatch.setenv("QUANT_PIPELINE_WATCHLIST", str(tmp_path / "watch.yaml"))
    watchlist = load_watchlist()
    request = freeze_request(MODEL, "fp8", {"tp": 4}, watchlist.entry_for(MODEL.name, "fp8"))
    assert (request.tp, request.method, request.scorer) == (4, "rtn", "streamed")
    assert with_watched_revision("org/model", "fp8", watchlist) == "org/model@v2"
    assert with_watched_revision("org/model@v3", "fp8", watchlist) == "org/model@v3"


def test_formats_in_any_spelling():
    assert parse_formats(["NVFP4,int4-awq", "nvfp4"]) == ["nvfp4", "int4_awq"]
    assert parse_formats(["All"]) == ["fp8", "nvfp4", "int4_awq", "mxfp4", "mxfp8"]
    assert parse_formats(["all,W4A8"])[4:] == ["mxfp8", "w4a8"]


def test_freezing_fills_in_the_size_for_the_device():
    request = freeze_request(MODEL, "fp8", {"device": "cpu", "samples": 3}, None)
    assert (request.samples, request.length, request.revision) == (3, 512, MODEL.revision)


def test_a_later_run_may_repeat_the_request_but_not_change_it():
    request = freeze_request(MODEL, "nvfp4", {"bits": 5, "engine": "vllm"}, None)
    continue_request(request, {"bits": 5.0, "engine": ["VLLM"]}, MODEL.revision)
    with pytest.raises(Refusal, match=r"--bits to 6\.0"):
        continue_request(request, {"bits": 6}, None)
    with pytest.raises(Refusal, match="revision"):
        continue_request(request, {}, "1" * 40)


def test_sources_may_be_paths(tmp_path):
    options = Options(calibration=[tmp_path / "a", "self"], evaluation=tmp_path / "b")
    assert (options.calibration, options.evaluation) == ([f"{tmp_path}/a", "self"], f"{tmp_path}/b")


def test_a_later_run_may_change_what_becomes_of_the_result():
    request = freeze_request(
        MODEL, "fp8", {"trial": True, "output": "hf://a/b", "public": True}, None
    )
    assert continue_request(request, {}, None) == request
    later = continue_request(request, {"promote": True, "output": "hf://a/c"}, None)
    assert (later.trial, later.promote, later.output, later.public) == (
        False,
        True,
        "hf://a/c",
        False,
    )
    assert continue_request(later, {"trial": True}, None).trial


def test_a_branch_of_a_folder_is_refused_as_such(tmp_path):
    with pytest.raises(Refusal, match="only a model on the hub has branches"):
        pin_model(None, str(tmp_path), "main", "fp8")
