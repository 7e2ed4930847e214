"""Render the templates, escaping values for HTML or Markdown."""

import re
from importlib.metadata import version
from typing import Any

import jinja2
from markupsafe import Markup, escape


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("quant_pipeline.release.report"),
        autoescape=template.endswith(".html"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"text": markdown_text, "fenced": markdown_block, "coded": html_code}
    return environment.get_template(template).render(version=version("quant-pipeline"), **values)


def html_code(message: str) -> Markup:
    """Escape a message as HTML, with the parts in backticks as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(message))))


def markdown_text(value: Any) -> str:
    """Escape a value as one line that Markdown shows literally, even in a table."""
    line = " ".join(str(value).split())
    # An underscore inside a word, as in int4_awq, means nothing to Markdown.
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)


def markdown_block(code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}sh\n{code}\n{fence}"
