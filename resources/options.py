"""A run's config, generated from `request.Options`."""

from typing import Any, Literal, get_args, get_origin

import dagster as dg
from pydantic import Field, create_model

from quant_pipeline.request import Options


class RunOptions(dg.ConfigurableResource):
    """How to quantize. What is left out comes from the watch list, or else the defaults."""

    revision: str | None = Field(default=None, description="The revision, if not the newest.")

    def given(self) -> dict[str, Any]:
        """The options that this run's config sets."""
        values = {name: getattr(self, name) for name in Options.model_fields}
        return {name: value for name, value in values.items() if value is not None}


def _plain(annotation: Any) -> Any:
    """The type without its constraints, which `Options` enforces with better messages."""
    origin, members = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return str
    if origin is list:
        return list[_plain(members[0])]  # type: ignore[misc]
    return _plain(members[0]) if members else annotation


# Every field is optional, so that an option left out can be told from one set to its default.
_fields: dict[str, Any] = {
    name: (_plain(field.annotation) | None, Field(default=None, description=field.description))
    for name, field in Options.model_fields.items()
}
OptionsResource = create_model(
    "OptionsResource", __base__=RunOptions, __doc__=RunOptions.__doc__, **_fields
)
