"""A place holds the releases of one model in one format, and says which."""

from typing import Any

from quant_pipeline.errors import Refusal


def refuse_other_release(place: str, record: Any, owner: dict[str, str]) -> None:
    if isinstance(record, dict) and owner.items() <= record.items():
        return
    is_ours = isinstance(record, dict) and owner.keys() <= record.keys()
    held = f"{record['model']} in {record['format']}" if is_ours else "something else"
    raise Refusal(
        f"{place} holds {held}.", "Choose another --output, with {model} or {format} in it."
    )
