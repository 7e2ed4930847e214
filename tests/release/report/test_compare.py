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


def test_tasks_and_answers_that_were_measured_differently_are_marked(tmp_path):
    store = Store(str(tmp_path))

    def compared(format, items, cap, capped):
        task = {"metric": "acc", "items": items, "recovery": 0.9, "interval": [0.8, 1.0]}
        answers = {"prompts": 8, "most_tokens": cap, "increase": 0.05}
        facts = {"tasks": {"sums": task}, "answers": answers | {"original": {"capped": capped}}}
        release(store, "one", format=format, more_facts=facts)
        return " ".join(compare(store, "org/model").stdout.split())

    alone = compared("fp8", 120, 256, 0.1)
    assert "90.0% (80.0% to 100.0%) 120 items" in alone and "+5.0%" in alone
    assert "don't compare" not in compared("mxfp8", 120, 256, 0.1)
    table = compared("nvfp4", 5, 8, 1.0)
    assert "different items of sums" in table and "different prompts or caps" in table
    assert "hidden" in table and table.count("+5.0%") == 2
