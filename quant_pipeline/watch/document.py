"""Reads YAML as people save it, and remembers where each value stands.

Scalars stay text, for the field that takes them to convert: YAML's own guesses would make
`1.10` a number and `no` a boolean wherever they appear.
"""

import re
from dataclasses import dataclass

import yaml
from upath import UPath

from quant_pipeline.data.decoding import read_chunks
from quant_pipeline.errors import Refusal
from quant_pipeline.fs.files import Location

MAX_CHARACTERS = 4 << 20
# What word processors and web pages put in place of plain characters.
TYPOGRAPHY = str.maketrans(
    "\u00a0\u202f\u201c\u201d\u2018\u2019\u2013", "  \"\"''-", "\u200b\ufeff\x1a"
)


@dataclass(frozen=True)
class Value:
    file: str
    node: yaml.Node

    @property
    def line(self) -> int:
        return self.node.start_mark.line + 1

    @property
    def is_empty(self) -> bool:
        return self.node.tag.endswith(":null")

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.node, yaml.MappingNode)

    def mistake(self, cause: str, fix: str) -> Refusal:
        return Refusal(f"{self.file}, line {self.line}: {cause}", fix)

    def text(self) -> str:
        if not isinstance(self.node, yaml.ScalarNode):
            raise self.mistake("one value belongs here.", "Check the indentation and the quotes.")
        return self.node.value.strip()

    def plain(self) -> str | list[str] | None:
        if isinstance(self.node, yaml.SequenceNode):
            return [item.text() for item in self.items()]
        return None if self.is_empty else self.text()

    def items(self) -> list["Value"]:
        """A list's items. Anything else is a list of one."""
        nodes = self.node.value if isinstance(self.node, yaml.SequenceNode) else [self.node]
        return [item for node in nodes if not (item := Value(self.file, node)).is_empty]

    def fields(self, depth: int = 0) -> dict[str, "Value"]:
        """A mapping's values, by names that ignore letter case, hyphens and spaces."""
        if self.is_empty:
            return {}
        if not self.is_mapping or depth > 2:
            raise self.mistake("`name: value` lines belong here.", "Put a space after each colon.")
        merged: dict[str, Value] = {}
        own: dict[str, Value] = {}
        for key_node, node in self.node.value:
            key, value = Value(self.file, key_node), Value(self.file, node)
            name = re.sub(r"[-\s]+", "_", key.text().lower().lstrip("-"))
            if name == "<<":
                for other in value.items():
                    merged = other.fields(depth + 1) | merged
            elif name in own:
                raise key.mistake(
                    f"{name} is given twice.", "Remove one, or start a new `- model:`."
                )
            else:
                own[name] = value
        return merged | own


def read_document(path: Location) -> Value | None:
    """None for a file that holds nothing."""
    text = ""
    for chunk in read_chunks(UPath(path)):
        text += chunk.translate(TYPOGRAPHY)
        if len(text) > MAX_CHARACTERS:
            raise Refusal(f"{path} is longer than {MAX_CHARACTERS:,} characters.", "Use patterns.")
    text = "\n".join(map(_tidy, text.split("\n")))
    try:
        node = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        tabs = "'\\t'" in str(error.problem)
        fix = "Indent with spaces, not tabs." if tabs else "Check the indentation and the quotes."
        raise Refusal(f"{path}, line {line}: this is not YAML: {error.problem}.", fix) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise Refusal(f"{path}, line {line}: there is a control character.", "Remove it.") from None
    except RecursionError:
        raise Refusal(
            f"{path} is nested hundreds deep.", "A watch list needs four levels."
        ) from None
    return Value(str(path), node) if node else None


def _tidy(line: str) -> str:
    content = line.lstrip()
    if not content or line.startswith("```"):  # A fence comes along when text is pasted.
        return ""
    # A tab is refused only as indentation, where its width would have to be guessed.
    return line[: len(line) - len(content)] + content.replace("\t", " ")
