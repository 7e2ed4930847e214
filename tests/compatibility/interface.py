"""What the docs promise to programs and scripts, as JSON values. Only public names are imported."""

import dataclasses
import inspect

import click
import dagster as dg

from quant_pipeline import api, definitions
from quant_pipeline.cli.main import main


def describe_interface():
    context = click.Context(main)
    commands = {name: main.get_command(context, name) for name in main.list_commands(context)}
    functions = [api.quantize, api.check, api.passed, api.Refusal, definitions.build_definitions]
    return {
        "names": dict.fromkeys(api.__all__, "exported"),
        "signatures": {function.__name__: _parameters(function) for function in functions},
        "fields": {
            "Options": {name: repr(value) for name, value in api.Options()},
            "Result": _fields(api.Result),
            "Finding": _fields(api.Finding),
        },
        "commands": {name: _flags(command) for name, command in commands.items()},
        "dagster": _dagster(definitions.defs),
    }


def _parameters(function):
    """A caller may rely on a parameter's name and default, and on its place if it has one."""
    return {
        name: ("by name" if each.kind is each.KEYWORD_ONLY else f"place {place}")
        + (", required" if each.default is each.empty else f", default {each.default!r}")
        for place, (name, each) in enumerate(inspect.signature(function).parameters.items())
    }


def _fields(kind):
    def default(field):
        if field.default_factory is not dataclasses.MISSING:
            return repr(field.default_factory())
        return "required" if field.default is dataclasses.MISSING else repr(field.default)

    return {field.name: default(field) for field in dataclasses.fields(kind)}


def _flags(command):
    def usage(parameter):
        info = parameter.to_info_dict()
        words = ["switch" if info.get("is_flag") else info["type"]["name"]]
        words += ["required"] * info["required"]
        words += ["repeated"] * (info["multiple"] or info["nargs"] != 1)
        words += [f"default {info['default']!r}"] * bool(info["default"])
        return ", ".join(words)

    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    options = [each for each in command.params if each not in arguments]
    return {
        **{f"argument {place}": usage(each) for place, each in enumerate(arguments)},
        **{flag: usage(each) for each in options for flag in each.opts},
    }


def _dagster(defs):
    assets = {}
    for asset in defs.assets:
        dimensions = asset.partitions_def.partitions_defs
        assets[asset.key.to_user_string()] = {
            "group": asset.group_names_by_key[asset.key],
            "pool": asset.op.pool,
            "after": sorted(key.to_user_string() for key in asset.dependency_keys),
            "partitions": [dimension.name for dimension in dimensions],
            "checks": {check.name: {"blocking": check.blocking} for check in asset.check_specs},
        }
    formats, models = (dimension.partitions_def for dimension in dimensions)
    return {
        "assets": assets,
        "formats": dict.fromkeys(formats.get_partition_keys(), "partition"),
        "dynamic partitions": models.name,
        "jobs": {job.name: "job" for job in defs.jobs},
        "sensors": {sensor.name: sensor.default_status.name for sensor in defs.sensors},
        "schedules": {schedule.name: schedule.cron_schedule for schedule in defs.schedules},
        "run config": {name: _config(resource) for name, resource in defs.resources.items()},
    }


def _config(resource):
    if not isinstance(resource, dg.ResourceDefinition):
        resource = resource.get_resource_definition()
    fields = resource.config_schema.config_type.fields
    return {
        name: field.config_type.key + ", required" * field.is_required
        for name, field in fields.items()
    }
