"""A place holds the releases of one model in one format, and says which."""

from typing import Any

from quant_pipeline.errors import Refusal


def refuse_other_release(place: str, record: Any, owner: dict[str, str]) -> None:
    if isinstance(record, dict) and owner.items() <= record.items():
        return
    is_ours = isinstance(record, dict) and owner.keys() <= record.keys()
    held = f"{record['model']} in {record['format']}" if is_ours else "something else"
    if is_ours and all(record[key] == owner[key] for key in ("model", "format")):
        cause = f"{place} holds {held}, made from another folder or URL of that name."
        raise Refusal(cause, "Choose another --output, or empty it.")
    raise Refusal(
        f"{place} holds {held}.", "Choose another --output, with {model} or {format} in it."
    )
