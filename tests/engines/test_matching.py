import re

import pytest
from compressed_tensors.utils.match import match_name
from hypothesis import given, settings
from hypothesis import strategies as st

from quant_pipeline.engines import matching

MATCHERS = [
    matching.exact_or_regex,
    matching.glob,
    matching.glob_regex_or_parent,
    matching.substring_or_glob,
    matching.wildcard_on_any_part,
]
seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)
parts = st.sampled_from(["model", "layers", "1", "10", "mlp", "gate", "gate_proj", "lm_head"])
names = st.lists(parts, min_size=1, max_size=4).map(".".join)
forms = st.sampled_from(["{}", "{}*", "*{}", "re:{}", "re:.*{}$"])
pattern_lists = st.lists(st.builds(str.format, forms, names), max_size=4)


@pytest.mark.parametrize(
    ("name", "pattern", "verdicts"),
    [
        ("model.mlp.gate_up_proj", "mlp.gate", "...x."),
        ("layers.10.mlp", "layers.1*", ".xxxx"),
        ("layers.10.mlp", "re:layers.1", "x...."),
        ("model.mlp.gate", r"re:.*\.gate$", "x.x.."),
        ("model.mlp.gate", "model.mlp", "..xx."),
        ("model.mlp.gate", "gate", "...xx"),
        ("lm_head", "LM_HEAD", "....."),
    ],
)
def test_where_the_engines_differ(name, pattern, verdicts):
    assert "".join(".x"[matches(name, [pattern])] for matches in MATCHERS) == verdicts


@seeded
@given(names, pattern_lists)
def test_compressed_tensors_agrees(name, patterns):
    expected = any(match_name(name, pattern) for pattern in patterns)
    assert matching.exact_or_regex(name, patterns) == expected


@seeded
@given(names, pattern_lists)
def test_a_glob_is_its_regular_expression(name, patterns):
    regexes = [".*".join(map(re.escape, pattern.split("*"))) for pattern in patterns]
    expected = any(re.fullmatch(regex, name) for regex in regexes)
    assert matching.glob(name, patterns) == expected
    assert all(matches(name, patterns) >= expected for matches in MATCHERS[2:])


@seeded
@given(names, pattern_lists)
def test_a_list_is_the_union_of_its_entries_and_a_full_name_always_matches(name, patterns):
    for matches in MATCHERS:
        assert matches(name, patterns) == any(matches(name, [pattern]) for pattern in patterns)
        assert matches(name, [*patterns, name])
