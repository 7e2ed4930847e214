import json

from click.testing import CliRunner

from quant_pipeline.cli.main import main
from tests.data.helpers import stories, write_jsonl


def data(source, model, *options):
    arguments = ["data", source, "--model", model, "--samples", 4, "--length", 32, *options]
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_json_gives_the_digest_of_the_tokens_that_a_run_uses(build, model, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["", *stories(8)])
    result = data(path, model, "--json")
    shown = json.loads(result.stdout)
    assert result.exit_code == 0
    assert (shown["rows_read"], shown["rows_skipped"], shown["tokens"]) == (9, 1, 128)
    assert shown["digest"] == build(path)[0].facts["digest"]


def test_the_summary_keeps_data_as_text(model, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["", *("[b]\x1b[2J" + text for text in stories(8))])
    output = data(path, model).stdout
    assert "1 skipped: no text; first at a.jsonl, line 1" in output
    assert r"[b]\x1b[2J" in output


def test_exit_statuses(model, tmp_path):
    assert data("self", model).exit_code == 0
    assert data(write_jsonl(tmp_path / "a.jsonl", ["Too short"]), model).exit_code == 1
    refused = data(tmp_path / "absent.csv", model)
    assert (refused.exit_code, refused.stdout) == (2, "")
    assert "doesn't exist" in refused.stderr
