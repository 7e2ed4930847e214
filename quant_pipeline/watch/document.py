"""Reads YAML as people save it, and gathers the mistakes found in it, each with its line.

Scalars stay text, for the field that takes them to convert: YAML's own guesses would make
`1.10` a number and `no` a boolean wherever they appear.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain

import yaml
from upath import UPath

from quant_pipeline.data.decoding import read_chunks
from quant_pipeline.errors import Refusal
from quant_pipeline.fs.files import Location

MAX_CHARACTERS = 4 << 20
MAX_MERGE_DEPTH = 2
MAX_MISTAKES_SHOWN = 100
# What word processors and web pages put in place of plain characters.
TYPOGRAPHY = str.maketrans(
    "\u00a0\u202f\u201c\u201d\u2018\u2019\u2013", "  \"\"''-", "\u200b\ufeff\x1a"
)
CHECK_INDENTATION = "Check the indentation and the quotes."
USE_DEFAULTS = "Put shared settings under `defaults:`."


@dataclass(frozen=True)
class Value:
    node: yaml.Node
    # The whole file's, as (line, cause, fix). A set, since many entries may inherit one mistake.
    mistakes: set[tuple[int, str, str]]

    @property
    def line(self) -> int:
        return self.node.start_mark.line + 1

    @property
    def is_empty(self) -> bool:
        return self.node.tag.endswith(":null")

    @property
    def is_scalar(self) -> bool:
        return isinstance(self.node, yaml.ScalarNode)

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.node, yaml.MappingNode)

    def report(self, cause: str, fix: str) -> None:
        self.mistakes.add((self.line, cause, fix))

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """A refusal ends the block, and becomes a mistake on this value's line."""
        try:
            yield
        except Refusal as refusal:
            self.report(refusal.cause, refusal.fix)

    def text(self) -> str:
        if not self.is_scalar:
            raise Refusal("one value belongs here.", CHECK_INDENTATION)
        return self.node.value.strip()

    def plain(self) -> str | list[str]:
        if isinstance(self.node, yaml.SequenceNode):
            return [item.text() for item in self.items()]
        return self.text()

    def items(self) -> list["Value"]:
        """A list's items. Anything else is a list of one."""
        nodes = self.node.value if isinstance(self.node, yaml.SequenceNode) else [self.node]
        return [item for node in nodes if not (item := replace(self, node=node)).is_empty]

    def pairs(self) -> list[str]:
        """A list's items as text, with each `name: value` among them as `name=value`."""
        texts = []
        for item in self.items():
            rows = item.node.value if item.is_mapping else [[item.node]]
            texts += ["=".join(replace(self, node=node).text() for node in row) for row in rows]
        return texts

    def fields(self, depth: int = 0) -> dict[str, "Value"]:
        """A mapping's values, by names that ignore letter case, hyphens and spaces."""
        if not self.is_mapping:
            if not self.is_empty:
                self.report("`name: value` lines belong here.", "Put a space after each colon.")
            return {}
        merged: dict[str, Value] = {}
        own: dict[str, Value] = {}
        for key_node, node in self.node.value:
            key, value = replace(self, node=key_node), replace(self, node=node)
            with key.reporting():
                name = re.sub(r"[-\s]+", "_", key.text().lower().lstrip("-"))
                if name in own:
                    raise Refusal(
                        f"{name} is given twice.", "Remove one, or start a new `- model:`."
                    )
                if name != "<<":
                    own[name] = value
                    continue
                for other in value.items():
                    if depth == MAX_MERGE_DEPTH:
                        cause = f"merge keys are nested more than {MAX_MERGE_DEPTH} deep."
                        raise Refusal(cause, USE_DEFAULTS)
                    merged = other.fields(depth + 1) | merged
        return merged | own


@contextmanager
def read_document(path: Location) -> Iterator[Value]:
    """The file's top value. The mistakes reported in the block are refused together at its end."""
    document = Value(_compose(path), set())
    yield document
    mistakes = sorted(document.mistakes)
    if len(mistakes) == 1:
        line, cause, fix = mistakes[0]
        raise Refusal(f"{path}, line {line}: {cause}", fix)
    if mistakes:
        shown = [
            f"  line {line}: {cause} {fix}" for line, cause, fix in mistakes[:MAX_MISTAKES_SHOWN]
        ]
        rest = " to see the rest" if len(shown) < len(mistakes) else ""
        raise Refusal(
            "\n".join([f"{path} has {len(mistakes):,} mistakes:", *shown]),
            f"Correct them, and run `quant-pipeline list --watched`{rest}.",
        )


def _compose(path: Location) -> yaml.Node:
    text = ""
    for chunk in read_chunks(UPath(path)):
        text += chunk.translate(TYPOGRAPHY)
        if len(text) > MAX_CHARACTERS:
            raise Refusal(f"{path} is longer than {MAX_CHARACTERS:,} characters.", "Use patterns.")
    text = "\n".join(map(_tidy, text.split("\n")))
    try:
        node = yaml.compose(text, yaml.SafeLoader) or yaml.MappingNode("map", [])
        _refuse_alias_bomb(node, path)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        tabs = "'\\t'" in str(error.problem)
        fix = "Indent with spaces, not tabs." if tabs else CHECK_INDENTATION
        raise Refusal(f"{path}, line {line}: this is not YAML: {error.problem}.", fix) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise Refusal(f"{path}, line {line}: there is a control character.", "Remove it.") from None
    except RecursionError:
        cause = f"{path} is nested hundreds deep, or has an alias inside its own anchor."
        raise Refusal(cause, "A watch list needs four levels.") from None
    return node


def _refuse_alias_bomb(top: yaml.Node, path: Location) -> None:
    """Aliases of aliases multiply, so a few lines can stand for billions of values."""

    @cache
    def written_out(node: yaml.Node) -> int:
        if isinstance(node, yaml.ScalarNode):
            return len(node.value) + 1
        inner = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
        if (size := sum(map(written_out, inner)) + len("{}, ")) > MAX_CHARACTERS:
            cause = (
                f"with its aliases written out, this is longer than {MAX_CHARACTERS:,} characters."
            )
            raise Refusal(f"{path}, line {node.start_mark.line + 1}: {cause}", USE_DEFAULTS)
        return size

    written_out(top)


def _tidy(line: str) -> str:
    content = line.lstrip()
    if not content or line.startswith("```"):  # A fence comes along when text is pasted.
        return ""
    # A tab is refused only as indentation, where its width would have to be guessed.
    return line[: len(line) - len(content)] + content.replace("\t", " ")
