from quant_pipeline.release.report.card import write_card
from quant_pipeline.release.report.page import write_report
from quant_pipeline.release.report.public import public_outcomes
from quant_pipeline.schema.facts import facts_of


def test_a_release_shows_kl_by_position_and_tool_calls(tmp_path, request_, facts, outcomes):
    facts["load_test"]["kl_by_position"] = [
        {"start": 0, "end": 2048, "kl": 0.11, "short_kl": 0.11},
        {"start": 2048, "end": 4096, "kl": 0.1357, "short_kl": 0.1246},
    ]
    calls = {"calls": 64, "parse": 0.97, "same_function": 0.94, "against": "original"}
    facts["load_test"]["engines"]["transformers"]["tool_calls"] = calls
    public, folder = public_outcomes(outcomes), tmp_path / "compressed-tensors"
    folder.mkdir()
    write_report(folder / "report.html", request_, public)
    write_card(folder, request_, facts_of(public), [])
    for name in ("report.html", "README.md"):
        page = (folder / name).read_text()
        assert all(text in page for text in ("2,048 to 4,096", "0.1357", "0.1246"))
        assert "the original makes, 97% parse and 94% name the same function" in page
