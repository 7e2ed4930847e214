import json
import random
import sys

import pytest
from click.testing import CliRunner

from benchmarks import table
from benchmarks.__main__ import main
from benchmarks.process import ROOT, measure
from benchmarks.protocol import Protocol
from benchmarks.rows import OURS, SUITES, Row
from benchmarks.work import Work
from quant_pipeline.errors import Refusal
from quant_pipeline.formats import FORMATS
from tests.tiny_models import build_tiny_model

PROTOCOL = Protocol("org/model", "calibration.jsonl", "evaluation.jsonl")


def result(kl, seconds):
    costs = {"quantize_cpu_seconds": seconds, "cpu_seconds": seconds + 9, "peak_gigabytes": 1}
    return {"score": {"kl": kl}} | costs


@pytest.mark.parametrize(
    ("samples", "said"), [([None], "16"), ([128], "128"), ([128, None], "16 or 128")]
)
def test_the_heading_counts_the_samples_that_its_rows_used(samples, said):
    results = {Row(OURS, "best", "nvfp4", samples=count): result(0.2, 100) for count in samples}
    assert f"calibrated on {said} x 512 tokens" in table.render("rivals", PROTOCOL, results)


def test_each_method_is_held_against_its_own_peer():
    lines = table.render(
        "uniform",
        PROTOCOL,
        {
            Row("llm-compressor", "gptq", "nvfp4"): result(0.4, 100),
            Row("llm-compressor", "autoround", "nvfp4"): result(0.25, 500),
            Row(OURS, "gptq", "nvfp4"): result(0.3, 40),
            Row(OURS, "best", "nvfp4"): result(0.2, 100),
            Row("llm-compressor", "gptq", "fp8"): {"error": "RuntimeError: no kernel"},
        },
    ).splitlines()

    assert lines[-4].endswith("| llm-compressor GPTQ | 0.75 | 0.40 |")
    assert lines[-3].endswith("| AutoRound | 0.80 | 0.20 |")
    assert lines[-1] == "`llm-compressor-gptq-fp8` stopped: RuntimeError: no kernel"


def test_a_folded_row_is_labelled_and_stands_beside_the_default():
    rows = [row for row in SUITES["uniform"]("nvfp4") if row.method in ("autoround", "best")]
    results = {row: result(kl, 100) for row, kl in zip(rows, (0.25, 0.2, 0.15), strict=True)}
    default, folded = table.render("uniform", PROTOCOL, results).splitlines()[-2:]
    assert "| **`best`** | 0.200 |" in default and "| AutoRound | 0.80 |" in default
    assert "| **`best`**, folded | 0.150 |" in folded and "| AutoRound | 0.60 |" in folded
    assert all(row.fold for row in SUITES["uniform"]("int4_awq") if row.tool == OURS)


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
    with pytest.raises(Refusal, match="other settings"):
        Work(tmp_path, Protocol("org/other", "calibration.jsonl", "evaluation.jsonl"))


def test_a_command_is_measured_with_its_children(tmp_path):
    child = "import sys; held = b'x' * 2 * 10**9; sys.exit(3)"
    parent = f"import subprocess, sys; sys.exit(subprocess.call([sys.executable, '-c', {child!r}]))"
    measured = measure([sys.executable, "-c", parent], PROTOCOL, tmp_path)
    assert measured["exit_status"] == 3 and measured["peak_gigabytes"] >= 2


@pytest.mark.slow
def test_a_run_is_scored_from_its_files_and_continued(tmp_path):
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
    }

    def bench(only):
        flags = [f"--{name}={value}" for name, value in (options | {"only": only}).items()]
        done = CliRunner().invoke(main, flags, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return {
            f.parent.name: json.loads(f.read_text()) for f in tmp_path.glob("work/rows/*/run.json")
        }

    (ours,) = bench(f"{OURS}-gptq-nvfp4-5.5bits").values()
    assert 5 < ours["bits"] <= 5.5
    assert ours["score"]["kl"] == pytest.approx(ours["reported_kl"], rel=0.3)

    assert bench("modelopt-*")["modelopt-auto_quantize-nvfp4-5.5bits"]["bits"] < 5.51
    rows = bench("plans-gptq-*")
    assert rows[f"{OURS}-gptq-nvfp4-5.5bits"] == ours
    plans = rows["plans-gptq-nvfp4-5.5bits"]["plans"]
    assert plans["ours"]["kl"] == pytest.approx(ours["score"]["kl"], rel=0.15)
    assert len(plans) == 8 and all(plan["bits"] < 5.51 for plan in plans.values())


@pytest.mark.parametrize("suite", SUITES)
def test_the_docs_have_a_place_for_each_suite(suite, tmp_path):
    page = tmp_path / "page.md"
    page.write_text((ROOT / "docs/benchmarks.md").read_text())
    table.write_into(page, suite, "the new tables\n")
    assert "the new tables" in page.read_text()
