"""Messages name the command line's flags. In the UI, people set run config instead."""

import re

from quant_pipeline.engines.engine import SERVERS
from quant_pipeline.formats import FORMATS
from quant_pipeline.request import Options

WORDS = "|".join([*FORMATS, *SERVERS, "rtn|gptq|best|max|streamed|auto_quantize|cpu|self"])
# What follows a flag is its value if it is one of those words, quoted, or has a digit or an `=`.
VALUE = rf"'[^']*'|[^\s,;]*[=\d](?:[^\s,;]*[^\s,;.])?|(?:{WORDS})\b"
# A command in backquotes is still to be typed.
FLAG = re.compile(rf"`[^`]*`|(?<![\w/-])--([a-z][a-z-]*)(?: ({VALUE}))?")
OTHERS = {
    "--store": "the `store` resource's `url`",
    "`quant-pipeline run --help`": "The config editor",
}


def with_config_keys(text: str) -> str:
    def key(found: re.Match[str]) -> str:
        name, value = (found[1] or "").replace("-", "_"), found[2]
        if name == "format":
            return f"the format {value}" if value else "the format"
        setting, name = "false" if name.startswith("no_") else "true", name.removeprefix("no_")
        if name not in Options.model_fields:
            return OTHERS.get(found[0], found[0])
        if Options.model_fields[name].annotation in (bool, bool | None):
            return f"`{name}: {setting}`" + (f" {value}" if value else "")
        return f"`{name}: {value}`" if value else f"`{name}`"

    return FLAG.sub(key, text)
