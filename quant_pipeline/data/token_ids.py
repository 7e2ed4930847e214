"""Parses pre-tokenized rows, as llm-compressor's scripts prepare them."""

import re
from dataclasses import dataclass
from typing import Any

from quant_pipeline.errors import Refusal

ID_COLUMNS = ("input_ids", "token_ids", "prompt_token_ids")
# A table's cell holds a list as Python prints it, with commas, or as NumPy does, without.
PRINTED_LIST = re.compile(r"\s*\[[-\d\s.,\[\]]*")
WHOLE_NUMBER = re.compile(r"(\d{1,18})(\.0*)?")


@dataclass(frozen=True)
class TokenIds:
    ids: list[int]
    # The row's file and position, for the message about an id that is not in the vocabulary.
    place: str


def is_numbers(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(PRINTED_LIST.fullmatch(cell))
    return isinstance(cell, list) and all(isinstance(item, int | float | list) for item in cell)


def parse_token_ids(cell: Any, attention_mask: Any, place: str) -> TokenIds | None:
    """Return the token ids whose attention mask is not 0, or None if there are none."""
    ids = _whole_numbers(cell, "the token ids", place)
    if isinstance(attention_mask, list):
        attention_mask = [
            int(attended) if isinstance(attended, bool) else attended for attended in attention_mask
        ]
    if ids and (mask := _whole_numbers(attention_mask, "attention_mask", place)):
        if len(mask) != len(ids):
            cause = f"{place}: attention_mask has {len(mask)} values for {len(ids)} token ids."
            raise Refusal(cause, "Tokenize the text again, or leave the mask out.")
        ids = [token for token, attended in zip(ids, mask, strict=True) if attended]
    return TokenIds(ids, place) if ids else None


def _whole_numbers(cell: Any, name: str, place: str) -> list[int]:
    if isinstance(cell, str):
        cell = re.findall(r"[^\s,\[\]]+", cell)
    elif isinstance(cell, list) and len(cell) == 1 and isinstance(cell[0], list):
        cell = cell[0]  # A batch of one, as `return_tensors` gives.
    numbers = []
    for item in cell if isinstance(cell, list) else [] if cell is None else [cell]:
        if not (match := WHOLE_NUMBER.fullmatch(str(item))):
            raise Refusal(
                f"{place}: {str(item)[:20]} in {name} is not a whole number of 0 or more.",
                "Give each row one flat list, as the tokenizer returns it, or give the text.",
            )
        numbers.append(int(match[1]))
    return numbers
