import json
import random
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from benchmarks import score, table
from benchmarks.__main__ import main
from benchmarks.process import ROOT, measure
from benchmarks.protocol import Protocol
from benchmarks.rows import OURS, SUITES, Row
from benchmarks.work import Work
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import FORMATS
from tests.tiny_models import build_tiny_model

PROTOCOL = Protocol("org/model", "calibration.jsonl", "evaluation.jsonl")


def results(kls):
    """Stand in for `compare`, with every paired interval 0.02 to either side."""

    def result(row):
        gaps = {other.name: kls[row] - kls[other] for other in kls if other != row}
        against = {
            name: {"kl": {"interval": [gap - 0.02, gap + 0.02], "distinguishable": abs(gap) > 0.02}}
            for name, gap in gaps.items()
        }
        score = {"checkpoint": row.name, "kl": kls[row], "kl_interval": None, "against": against}
        costs = {"quantize_cpu_seconds": 5, "cpu_seconds": 9, "peak_gigabytes": 1}
        return {"score": score, "processor": "A"} | costs

    return {row: result(row) for row in kls}


@pytest.mark.parametrize(
    ("samples", "said"), [([None], "16"), ([128], "128"), ([128, None], "16 or 128")]
)
def test_the_heading_counts_the_samples_that_its_rows_used(samples, said):
    rows = results({Row(OURS, "best", "nvfp4", samples=count): 0.2 for count in samples})
    assert f"calibrated on {said} x 512 tokens" in table.render("rivals", PROTOCOL, rows)["rivals"]


def test_our_rows_are_held_against_the_best_peer_of_their_format():
    kls = dict(zip(SUITES["uniform"]("nvfp4"), (0.4, 0.25, 0.24, 0.2, 0.15, 0.1), strict=True))
    rows = results(kls | {Row("llm-compressor", "gptq", "mxfp8"): 0.03})
    rows[Row("llm-compressor", "gptq", "fp8")] = {"error": "No kernel.", "processor": "B"}
    text = table.render("uniform", PROTOCOL, rows)["uniform"]

    assert "Device: cpu (A, B)." in text
    assert "| **`best`** | 0.240 | 0.96 (0.88 to 1.04) |" in text
    assert "| **`max`**, folded | 0.100 | 0.40 (0.32 to 0.48) |" in text
    assert text.endswith(
        "apart:\n\n- `nvfp4`: AutoRound and `best`\n\n"
        "`llm-compressor-gptq-fp8` stopped: No kernel.\n"
    )


def test_without_peers_max_is_held_against_best():
    rows = results(dict(zip(SUITES["experts"]("nvfp4"), (0.2, 0.1), strict=True)))
    assert (
        "| **`max`** | 0.100 | 0.50 (0.40 to 0.60) |"
        in table.render("experts", PROTOCOL, rows)["experts"]
    )


def test_a_budget_on_active_bits_is_held_against_the_one_on_size():
    rows = results(dict(zip(SUITES["active"]("nvfp4"), (0.2, 0.1), strict=True)))
    for result, bits, active in zip(rows.values(), (5, 6), (5.5, 5.4), strict=True):
        result |= {"bits": bits, "active_bits": active}
    text = table.render("active", PROTOCOL, rows)["active"]
    assert "| `--active-bits 5.500` | 6.000 | 5.400 | 0.100 | 0.50 (0.40 to 0.60) |" in text


def test_the_headline_names_each_row_by_the_options_that_a_user_gives():
    rows = [*SUITES["uniform"]("int4_awq"), *SUITES["uniform"]("mxfp4")]
    kls = {row: (number + 1) / 100 for number, row in enumerate(rows)}
    assert table.render("uniform", PROTOCOL, results(kls))["headline"].splitlines()[2:] == [
        "| llm-compressor GPTQ | 0.0100 | 0.0500 |",
        "| AutoRound | 0.0200 | 0.0600 |",
        "| quant-pipeline `--method best` | 0.0300 | 0.0700 |",
        "| quant-pipeline `--method max` | 0.0400 | 0.0900 |",
        "| quant-pipeline `--method best --fold` |  | 0.0800 |",
        "| quant-pipeline `--method max --fold` |  | 0.100 |",
    ]


def test_a_suite_replaces_only_its_own_section_of_the_page(tmp_path):
    page = tmp_path / "page.md"
    text = "<!-- uniform -->\nold\n<!-- end of uniform -->\n<!-- mixed -->\n{}<!-- end of mixed -->"
    page.write_text(text.format("old\n"))
    table.write_into(page, "mixed", "new \\1\n")
    assert page.read_text() == text.format("new \\1\n")


def test_no_two_rows_share_a_folder():
    rows = {row for format in FORMATS for suite in SUITES.values() for row in suite(format)}
    assert len({row.name for row in rows}) == len(rows)


def test_a_work_folder_holds_one_protocol(tmp_path):
    Work(tmp_path, PROTOCOL)
    with pytest.raises(Refusal, match="other settings: model"):
        Work(tmp_path, Protocol("org/other", "calibration.jsonl", "evaluation.jsonl"))


def test_a_command_is_measured_with_its_children(tmp_path):
    child = "import sys; held = b'x' * 2 * 10**9; sys.exit(3)"
    parent = f"import subprocess, sys; sys.exit(subprocess.call([sys.executable, '-c', {child!r}]))"
    measured = measure([sys.executable, "-c", parent], PROTOCOL, tmp_path)
    assert measured["exit_status"] == 3 and measured["peak_gigabytes"] >= 2


def test_an_interrupted_command_is_no_result(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        measure([sys.executable, "-c", "raise KeyboardInterrupt"], PROTOCOL, tmp_path)


def test_redoing_a_budget_redoes_the_rows_that_share_its_store(tmp_path, monkeypatch):
    finished = []
    monkeypatch.setattr("benchmarks.__main__._finish", lambda run, rows: finished.extend(rows))
    flags = [f"--calibration={__file__}", f"--evaluation={__file__}", f"--work={tmp_path}"]
    done = CliRunner().invoke(main, [*flags, "--suite=active", "--only=*5bits", "--redo"])
    assert done.exit_code == 0 and finished == [*SUITES["active"]("nvfp4")]
    assert "No row is chosen" in CliRunner().invoke(main, [*flags, "--only=typo"]).output


@pytest.mark.slow
def test_a_run_is_scored_from_its_files_and_continued(tmp_path, capsys):
    letters = random.Random(0)
    for name in ("calibration", "evaluation"):
        rows = [{"text": "".join(letters.choices("etaoin shrdlu", k=200))} for _ in range(32)]
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = {
        "model": build_tiny_model("llama", tmp_path / "model"),
        "calibration": tmp_path / "calibration.jsonl",
        "evaluation": tmp_path / "evaluation.jsonl",
        "work": tmp_path / "work",
        "length": 64,
        "samples": 8,
        "windows": 8,
        "suite": "mixed",
    }

    def bench(only):
        flags = [f"--{name}={value}" for name, value in (options | {"only": only}).items()]
        done = CliRunner().invoke(main, flags, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return {
            f.parent.name: json.loads(f.read_text()) for f in tmp_path.glob("work/rows/*/run.json")
        }

    too_many = options | {"windows": 400, "work": tmp_path / "other", "only": f"{OURS}-gptq-nvfp4"}
    refused = CliRunner().invoke(main, [f"--{name}={value}" for name, value in too_many.items()])
    assert refused.exit_code == 1 and "not 400" in refused.output

    (ours,) = bench(f"{OURS}-gptq-nvfp4-5.5bits").values()
    assert 5 < ours["bits"] <= 5.5
    assert ours["score"]["kl"] == pytest.approx(ours["reported_kl"], rel=0.3)
    score.main(tmp_path / "work", Path(ours["checkpoint"]))
    loaded_whole = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert loaded_whole["kl"] == pytest.approx(ours["score"]["kl"], rel=0.05)

    assert bench("modelopt-*")["modelopt-auto_quantize-nvfp4-5.5bits"]["bits"] < 5.51
    rows = bench("plans-gptq-*")
    assert rows[f"{OURS}-gptq-nvfp4-5.5bits"] == ours
    plans = rows["plans-gptq-nvfp4-5.5bits"]["plans"]
    assert plans["ours"]["kl"] == pytest.approx(ours["score"]["kl"], rel=0.15)
    assert len(plans) == 8 and all(plan["bits"] < 5.51 for plan in plans.values())


@pytest.mark.parametrize("suite", table.PAGES)
def test_the_docs_have_a_place_for_each_suite(suite, tmp_path):
    page = tmp_path / "page.md"
    page.write_text((ROOT / table.PAGES[suite]).read_text())
    table.write_into(page, suite, "the new tables\n")
    assert "the new tables" in page.read_text()
