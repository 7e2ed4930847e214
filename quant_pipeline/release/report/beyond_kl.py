"""Format KL by position and the tool calls' results, for the report, the card and the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from quant_pipeline.schema.facts import Facts, PositionKl, ToolCallFacts


def position_rows(ranges: Sequence[PositionKl]) -> list[dict[str, str]]:
    """Return a table's rows, or none if it would only repeat the mean KL."""
    rows = [
        {"Positions": f"{one['start']:,} to {one['end']:,}", "KL": f"{one['kl']:.4f}"}
        | ({"KL in short sequences": f"{one['short_kl']:.4f}"} if "short_kl" in one else {})
        for one in ranges
    ]
    return rows if len(rows) > 1 else []


def tool_call_texts(by_engine: Mapping[str, ToolCallFacts]) -> list[str]:
    return [
        f"On {engine}, of {calls['calls']} tool calls that the "
        f"{'original makes' if calls['against'] == 'original' else 'requests ask for'}, "
        f"{calls['parse']:.0%} parse and {calls['same_function']:.0%} name the same function."
        for engine, calls in by_engine.items()
    ]


def template_values(facts: Facts) -> dict[str, Any]:
    test = facts.get("load_test", {})
    engines = test.get("engines", {})
    calls = {name: one["tool_calls"] for name, one in engines.items() if "tool_calls" in one}
    return {
        "position_rows": position_rows(test.get("kl_by_position", [])),
        "tool_calls": tool_call_texts(calls),
    }
