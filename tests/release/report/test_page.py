import base64
import io
import math
import re
from itertools import pairwise

import pytest
from PIL import Image

from quant_pipeline.loadtest.checks import NO_SERVER
from quant_pipeline.release.report.page import write_report
from quant_pipeline.release.report.plots import comparison_as_markdown, plots_as_markdown
from quant_pipeline.schema.findings import Finding, Outcome
from quant_pipeline.schema.steps import STEPS
from tests.release.report.conftest import MARKUP

pytestmark = pytest.mark.usefixtures("real_pictures")


@pytest.fixture
def report(tmp_path, request_):
    def report(outcomes):
        request = request_.model_copy(update={"model": MARKUP, "exclude": [MARKUP]})
        write_report(tmp_path / "report.html", request, outcomes)
        return (tmp_path / "report.html").read_text()

    return report


def verdict(page, check):
    return re.search(rf'id="{check}".*?class="badge [\w-]+">(.*?)<', page, re.DOTALL)[1]


def test_the_page_is_escaped_whole_and_repeatable(report, outcomes):
    page = report(outcomes)
    assert "<script" not in page
    assert "Private" not in page
    assert "<img src=x" not in page
    assert len(re.findall('src="data:image/svg', page)) == len(re.findall('src="', page)) == 3
    assert all(figure in page for figure in ("0.1234", "1.500", "21.50", "82.5%", "130.0 MB"))
    assert all(f'id="{name}"' in page for step in STEPS[:-1] for name in step.checks)
    assert (verdict(page, "no_overlap"), verdict(page, "enough_real_tokens")) == (
        "passed",
        "warning",
    )
    assert report(outcomes) == page


def test_a_run_that_stopped_early_says_why(report):
    error = Finding("held-out-overlap", "error", "held_out", "They overlap.", "Part them.")
    page = report({"dataset": Outcome({}, {"no_overlap": [error]})})
    assert "Nothing was published" in page
    assert "They overlap." in page
    assert (verdict(page, "no_overlap"), verdict(page, "budget_holds")) == ("failed", "not run")


def test_a_load_test_without_a_server_is_not_shown_as_passed(report, facts):
    outcomes = {"load_test": Outcome(facts["load_test"], {"serves_under_load": []})}
    assert verdict(report(outcomes), "serves_under_load") == "passed"
    outcomes = {"load_test": Outcome(facts["load_test"], {"serves_under_load": [NO_SERVER]})}
    assert verdict(report(outcomes), "serves_under_load") == "unchecked"


def test_a_wrecked_model_still_gets_a_report(report, outcomes, facts):
    facts["load_test"]["quality"] |= {"kl": math.nan, "perplexity": math.inf}
    facts["load_test"]["layer_error"][1:] = [math.inf, math.nan]
    facts["load_test"]["engines"]["transformers"]["load"][0]["token_ms"] = None
    assert "<b>nan</b>" in report(outcomes)


def test_dagster_gets_the_plots_that_the_facts_allow(facts):
    plots = plots_as_markdown({"search": facts["search"]})
    assert list(plots) == ["layers", "curve"]
    encoded = re.fullmatch(r"!\[curve\]\(data:image/png;base64,(.*)\)", plots["curve"])[1]
    colours = Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGB").getcolors(1 << 20)
    ring_around_the_chosen_plan = (0xE6, 0x9F, 0x00)
    assert ring_around_the_chosen_plan in {colour for _, colour in colours}
    assert plots_as_markdown({}) == {}


@pytest.mark.parametrize("sizes", [(0.4651e6, 0.4683e6), (5.7e9, 9.1e9), (395e9, 688e9)])
def test_the_comparisons_labels_do_not_run_together(sizes, monkeypatch):
    def measure(figure, kind):
        figure.draw_without_rendering()
        boxes = [label.get_window_extent() for label in figure.axes[0].get_xticklabels()]
        gaps.extend(right.x0 - left.x1 for left, right in pairwise(boxes))

    gaps = []
    monkeypatch.setattr("quant_pipeline.release.report.plots.as_data_uri", measure)
    comparison_as_markdown([("nvfp4 mix", sizes[0], 0.08), ("fp8_dynamic", sizes[1], 0.01)])
    assert min(gaps) > 20
