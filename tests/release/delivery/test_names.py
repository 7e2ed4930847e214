import pytest

from quant_pipeline.errors import Refusal
from quant_pipeline.schema.output_names import output_for
from quant_pipeline.schema.request import parse_options
from tests.assets.helpers import invoke


@pytest.mark.parametrize(
    "typed, place",
    [
        ("out/", "out/fp8"),
        ("out/{model}-{format}", "out/tiny-fp8"),
        ("HF://me/{model}", "hf://me/tiny"),
        ("hf:me/x", "hf://me/x"),
        (" s3:/bucket//x/ ", "s3://bucket/x/fp8"),
        ("s3://bucket/{format}/{model}", "s3://bucket/fp8/tiny"),
    ],
)
def test_where_a_release_goes(typed, place):
    assert output_for(parse_options({"output": typed}).output, "/models/tiny", "fp8") == place


@pytest.mark.parametrize(
    "typed",
    ["gs://b", "https://x.org/y", "hf://name", "hf://datasets/a", "s3://k:secret@b", "{x-y}"],
)
def test_what_is_no_output(typed):
    with pytest.raises(Refusal, match="--output") as refused:
        parse_options({"output": typed})
    assert "secret" not in str(refused.value)


def test_two_formats_need_two_repositories(model):
    done = invoke("run", model, "--format", "fp8,nvfp4", "--output", "hf://me/one")
    assert done.exit_code == 2 and "{format}" in done.stderr


def test_plan_refuses_the_folder_that_run_would(model):
    done = invoke("plan", model, "--format", "fp8", "--output", "/proc/absent")
    assert done.exit_code == 2 and "can't be written" in done.stderr
