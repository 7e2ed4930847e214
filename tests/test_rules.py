import re
from pathlib import Path

from quant_pipeline.schema.rules import RULES
from quant_pipeline.schema.steps import STEPS

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/checks.md").read_text()


def missing_from_the_page(rows):
    lines = (f"| {' | '.join(cells)} |" for cells in rows)
    return "\n".join(line for line in lines if line not in PAGE)


def test_each_of_the_twenty_kinds_is_planted_by_a_test():
    text = "".join(file.read_text() for file in (ROOT / "tests").rglob("test_*.py"))
    reported = set(re.findall(r"(?m)^\| `([a-z-]+)` \|.*#\d+ \|$", PAGE))
    assert len(reported) == 20
    assert reported <= set(re.findall(r'plants\("([a-z-]+)"\)', text)) <= RULES.keys()


def test_the_page_has_every_rule_with_its_fix():
    rows = dict(re.findall(r"(?m)^\| `([a-z-]+)` \|(.*)", PAGE))
    assert [rule.id for rule in RULES.values() if rule.id not in rows] == []
    assert [rule.id for rule in RULES.values() if rule.fix not in rows[rule.id]] == []


def test_the_page_has_every_asset_check():
    assert not missing_from_the_page(
        [f"`{step.asset}`", f"`{name}`", description]
        for step in STEPS
        for name, description in step.checks.items()
    )


def test_every_finding_comes_from_a_registered_rule():
    sources = [*(ROOT / "quant_pipeline").rglob("*.py"), *(ROOT / "assets").rglob("*.py")]
    makers = {file.name for file in sources if re.search(r"\bFinding\(", file.read_text())}
    assert makers == {"rules.py", "manifest.py"}
