"""The report in a real browser, at the widths of phones, tablets and laptops."""

import pytest

from quant_pipeline.release.report.page import write_report
from quant_pipeline.schema.findings import Finding, Outcome
from tests.assets.browser import chromium

# The cards that have to be scrolled sideways, and the page itself if it has to be.
CLIPPED = """[document.documentElement, ...document.querySelectorAll('.card')]
    .filter(one => one.scrollWidth > one.clientWidth).map(one => one.id)"""


@pytest.mark.slow
def test_warnings_are_whole_at_every_width_and_give_what_they_cite(request_, outcomes, tmp_path):
    name = (
        "model.language_model.layers.10.block_sparse_moe.experts.127.down_proj.input_global_scale"
    )
    warning = Finding("scales-consumed", "warning", name, "Unused.", "See `check <it>`.")
    facts = outcomes["load_test"].facts | {"simulated_kl": 0.1357}
    outcomes["load_test"] = Outcome(facts, {"loads_every_tensor": [warning]})
    write_report(tmp_path / "report.html", request_, outcomes)
    with chromium() as browser:
        page = browser.new_page()
        page.set_content((tmp_path / "report.html").read_text())
        for width in (390, 700, 768, 844, 901, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(CLIPPED) == [], width
        assert page.locator("#warnings i code").all_inner_texts() == ["check <it>"]
        assert "as planned, is 0.1357" in page.locator("#figures").inner_text()
