"""Loads a hand-written YAML file with ruamel.yaml, keeping the line of each key and value.

Every scalar except null stays a string, and the field that receives it converts it. YAML's own
typing would turn `0123` and `1e5` into numbers, and its versions disagree about `yes` and `on`.
"""

import re
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

from ruamel.yaml import YAML, MappingNode, Node, SafeConstructor, ScalarNode
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.scanner import Scanner

from quant_pipeline.data.decoding import read_chunks
from quant_pipeline.errors import Refusal
from quant_pipeline.fs.files import Location

MAX_CHARACTERS = 4 << 20
NULL_TAG = "tag:yaml.org,2002:null"
# Word processors and web pages put these in place of plain characters.
TYPOGRAPHY = str.maketrans(
    "\u00a0\u202f\u201c\u201d\u2018\u2019\u2013", "  \"\"''-", "\u200b\ufeff\x1a"
)
CODE_FENCE_OR_TRAILING_SPACE = re.compile(r"^```.*|(?<![ \t])[ \t]++$", re.MULTILINE)
# A tab is refused only as indentation, where its width would have to be guessed.
TABS_AFTER_TEXT = re.compile(r"(\S *+)\t[ \t]*+")


class Mistake(NamedTuple):
    line: int
    cause: str
    fix: str


class Text(str):
    line: int


class Items(list[Any]):
    line: int


class Fields(dict[Text, Any]):
    line: int


class _Constructor(SafeConstructor):
    def construct_object(self, node: Node, deep: bool = False) -> Any:
        value: Text | Items | Fields
        if isinstance(node, ScalarNode):
            if node.tag == NULL_TAG:
                return None
            value = Text(node.value.strip())
        elif isinstance(node, MappingNode):
            value = Fields(self.construct_mapping(node))
        else:
            value = Items(item for item in self.construct_sequence(node) if item is not None)
        value.line = node.start_mark.line + 1
        return value


class _Scanner(Scanner):
    """Remembers the last scalar that spans lines, as one does if a colon or a quote is missing."""

    multiline_scalar: Any = None

    def scan_plain(self) -> Any:
        return self._remember(super().scan_plain())

    def scan_flow_scalar(self, style: Any) -> Any:
        return self._remember(super().scan_flow_scalar(style))

    def _remember(self, token: Any) -> Any:
        if token.end_mark.line > token.start_mark.line:
            self.multiline_scalar = token
        return token


def load_yaml(path: Location, mistakes: set[Mistake]) -> Any:
    """Return the file's value. Repeated keys go to `mistakes`, and a syntax error is refused."""
    text = ""
    for chunk in read_chunks(path):
        text += chunk.translate(TYPOGRAPHY)
        if len(text) > MAX_CHARACTERS:
            raise Refusal(f"{path} is longer than {MAX_CHARACTERS:,} characters.", "Use patterns.")
    text = TABS_AFTER_TEXT.sub(r"\1 ", CODE_FENCE_OR_TRAILING_SPACE.sub("", text))
    yaml = YAML(typ="safe", pure=True)
    yaml.Scanner, yaml.Constructor, yaml.allow_duplicate_keys = _Scanner, _Constructor, True
    try:
        if (node := yaml.compose(text)) is None:
            return None
        _check_nodes(node, path, mistakes)
        return yaml.constructor.construct_document(node)
    except MarkedYAMLError as error:
        line = _line_of_syntax_error(error, yaml.scanner.multiline_scalar)
        fix = "Check the colons, quotes, brackets and indentation."
        if "'\\t'" in str(error.problem):
            fix = "Indent with spaces, not tabs."
        raise Refusal(f"{path}, line {line}: this is not YAML: {error.problem}.", fix) from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise Refusal(f"{path}, line {line}: there is a control character.", "Remove it.") from None
    except (AssertionError, OverflowError, ValueError) as error:
        # ruamel.yaml raises these for an unknown %YAML version and for an impossible escape.
        raise Refusal(f"{path} is not YAML: {error}.", "Correct or remove that.") from None
    except RecursionError:
        cause = f"{path} is nested hundreds deep, or has an alias inside its own anchor."
        raise Refusal(cause, "A watch list needs four levels.") from None


def _line_of_syntax_error(error: MarkedYAMLError, multiline_scalar: Any) -> int:
    """Return the line where a syntax error starts.

    The parser notices an unfinished key, string or bracket only on a later line.
    """
    is_unfinished = re.search("simple key|quoted scalar|a flow [sm]", error.context or "")
    mark = error.context_mark if is_unfinished else error.problem_mark
    if multiline_scalar and multiline_scalar.end_mark.line == mark.line:
        mark = multiline_scalar.start_mark
    return int(mark.line) + 1


def _check_nodes(top: Node, path: Location, mistakes: set[Mistake]) -> None:
    """Check the keys, and the size: aliases of aliases can stand for billions of values."""

    @cache
    def expanded_size(node: Node) -> int:
        if isinstance(node, ScalarNode):
            return len(node.value) + 1
        if isinstance(node, MappingNode):
            _check_keys(node, path, mistakes)
        children = chain(*node.value) if isinstance(node, MappingNode) else node.value
        if (size := sum(map(expanded_size, children)) + len("{}, ")) > MAX_CHARACTERS:
            raise Refusal(
                f"{path}, line {node.start_mark.line + 1}: with its aliases written out, this is "
                f"longer than {MAX_CHARACTERS:,} characters.",
                "Put shared settings under `defaults:`.",
            )
        return size

    expanded_size(top)


def _check_keys(mapping: MappingNode, path: Location, mistakes: set[Mistake]) -> None:
    seen = set()
    for key, _ in mapping.value:
        line = key.start_mark.line + 1
        if not isinstance(key, ScalarNode) or key.tag == NULL_TAG:
            cause = f"{path}, line {line}: a name belongs before the colon."
            raise Refusal(cause, "Put a value that starts with a brace in quotes.")
        if (name := setting_name(key.value)) in seen:
            fix = "Remove one, or start a new `- model:`."
            mistakes.add(Mistake(line, f"{name} is given twice.", fix))
        seen.add(name)


def setting_name(key: str) -> str:
    """Normalize a key: ignore letter case, hyphens and spaces, and accept some lists' plurals."""
    name = re.sub(r"[-\s]+", "_", key.lower().lstrip("-"))
    return name[:-1] if name in ("formats", "engines", "layers", "tasks") else name
