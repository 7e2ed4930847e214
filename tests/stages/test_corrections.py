from dataclasses import replace

import pytest

from quant_pipeline.instance import open_instance
from quant_pipeline.loadtest import load_test
from quant_pipeline.resources.dagster_private import materializations
from tests.assets.conftest import model as model
from tests.assets.conftest import quick as quick
from tests.assets.conftest import text as text
from tests.assets.helpers import as_flags, invoke, json_lines


def test_a_plan_that_the_engine_finds_over_the_limit_is_widened(
    model, quick, light_run, monkeypatch
):
    def run(*words):
        (result,) = json_lines(invoke("run", model, *as_flags(quick), "--json", *words).stdout)
        return result

    def a_tenth_worse(*arguments):
        scores = score(*arguments)
        return replace(
            scores, engine=scores.engine and replace(scores.engine, kl=1.1 * scores.planned.kl)
        )

    score, limit = load_test.score, 1.03 * run("--bits", 6)["kl"]
    monkeypatch.setattr(load_test, "score", a_tenth_worse)
    result = run("--max-kl", limit)

    assert result["status"] == "published" and 0.6 * limit < result["kl"] <= limit
    (note,) = (one for one in result["findings"] if one["rule"] == "plan-corrected")
    assert f"widened to {result['bits']:.2f}" in note["message"]
    with open_instance() as instance:
        shown = materializations(instance, result["run_id"])
    assert shown["exported_checkpoint"]["bits"] == pytest.approx(result["bits"], rel=1e-3)
    published = shown["engine_load_test"]["chain"]["keys"]
    for asset, stage in (("mixed_precision_search", "search"), ("exported_checkpoint", "export")):
        assert shown[asset]["chain"]["keys"][stage] == published[stage]
        assert published[stage] in shown[asset]["artifact"]
    shares = [v for name, v in shown["mixed_precision_search"].items() if name.startswith("share/")]
    assert len(shares) > 1 and all(share == float(f"{share:.4g}") for share in shares)
