import json

from click.testing import CliRunner

from quant_pipeline.cli.main import main
from quant_pipeline.store.artifacts import Store
from tests.store.helpers import release


def compare(store, *arguments):
    arguments = ["compare", *arguments, "--store", store.url]
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def test_the_current_release_of_each_format_is_shown(tmp_path):
    store = Store(str(tmp_path))
    release(store, "old", format="fp8", kl=0.9)
    release(store, "new", format="fp8", kl=0.02)
    release(store, "new", format="mxfp8", kl=0.03)
    release(store, "new", model="org/other", format="nvfp4")

    lines = compare(store, "https://huggingface.co/org/model", "--json").stdout.splitlines()
    assert [(e["format"], e["kl"]) for e in map(json.loads, lines)] == [
        ("fp8", 0.02),
        ("mxfp8", 0.03),
    ]
    table = " ".join(compare(store, "org/model").stdout.split())
    assert "KL, mean 0.0200 0.0300" in table
    assert "transformers ran ran" in table
    assert "doesn't compare" not in table

    release(store, "newer", format="fp8")
    assert "different revisions" in compare(store, "org/model").stdout


def test_an_unpublished_model_is_refused(tmp_path):
    result = compare(Store(str(tmp_path)), "org/model")
    assert result.exit_code == 2
    assert "Nothing is published for org/model" in result.stderr
