"""A run's config, generated from `request.Options`."""

from typing import Any, Literal, get_args, get_origin

import dagster as dg
from pydantic import Field, create_model
from pydantic.fields import FieldInfo

from quant_pipeline.schema.request import Options


class RunOptions(dg.ConfigurableResource):
    """How to quantize. An empty or omitted option comes from the watch list or the defaults."""

    revision: str | None = Field(default=None, description="The revision, if not the newest.")

    def given(self) -> dict[str, Any]:
        """Return the options that this run's config sets."""
        values = {name: getattr(self, name) for name in Options.model_fields}
        return {name: value for name, value in values.items() if value is not None}


def _plain(annotation: Any) -> Any:
    """Strip a type of its constraints, which `Options` enforces with better messages."""
    origin, members = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return str
    if origin is list:
        return list[_plain(members[0])]  # type: ignore[misc]
    return _plain(members[0]) if members else annotation


# Every field is optional, so that an omitted option differs from value set to its default.
_fields: dict[str, Any] = {
    name: (_plain(field.annotation) | None, Field(default=None, description=field.description))
    for name, field in Options.model_fields.items()
}
OptionsResource = create_model(
    "OptionsResource", __base__=RunOptions, __doc__=RunOptions.__doc__, **_fields
)
SOURCES = {str: dg.StringSource, int: dg.IntSource, bool: dg.BoolSource, float: float}
PERCENTAGE_OPTIONS = ("min_recovery", "max_length_increase")


def _config_field(name: str, field: FieldInfo) -> dg.Field:
    """Build an option's config field.

    This uses Dagster's older config API, because a `ConfigurableResource` accepts neither a single
    value for a list nor `99%` for a number.
    """
    plain = _plain(field.annotation)
    if name in PERCENTAGE_OPTIONS:
        kind: Any = dg.Any
    elif members := get_args(plain):
        kind = dg.Noneable(dg.ScalarUnion(members[0], [SOURCES[members[0]]]))
    else:
        kind = dg.Noneable(SOURCES[plain])
    if plain in (str, list[str]) or name in PERCENTAGE_OPTIONS:
        # The config editor prefills the fields that have a default. An empty string means unset.
        return dg.Field(kind, default_value="", description=field.description)
    return dg.Field(kind, is_required=False, description=field.description)


_schema = {name: _config_field(name, field) for name, field in OptionsResource.model_fields.items()}


@dg.resource(config_schema=_schema, description=RunOptions.__doc__)
def options_at_launch(context: dg.InitResourceContext) -> RunOptions:
    """Return the options unvalidated, because the first step reports mistakes more clearly."""
    return OptionsResource.model_construct(
        **{name: value for name, value in context.resource_config.items() if value != ""}
    )
