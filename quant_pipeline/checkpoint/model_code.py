"""Find what a model's custom Python code imports and mentions, by parsing it without running it."""

import ast
import posixpath
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

# transformers finds imports with this pattern, and requires the file even if the match is inside a
# string.
_RELATIVE_IMPORT = re.compile(rb"^\s*from\s+\.(\w+)\s+import", re.MULTILINE)


@dataclass
class Mentions:
    # The files that the code's relative imports could refer to. Some may not exist.
    imports: set[str] = field(default_factory=set)
    strings: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)


def module_files(folder: str, module: str) -> list[str]:
    """Return the files that importing a dotted name from `folder` would run, if they exist."""
    steps = module.split(".")
    paths = [posixpath.join(folder, *steps[: end + 1]) for end in range(len(steps))]
    return [f"{paths[-1]}.py", *(f"{path}/__init__.py" for path in paths)]


def read_mentions(name: str, code: bytes) -> Mentions:
    folder, mentions = posixpath.dirname(name), Mentions()
    for module in _RELATIVE_IMPORT.findall(code):
        mentions.imports.update(module_files(folder, module.decode()))
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(code)
    except (SyntaxError, ValueError, RecursionError):
        # transformers will report the syntax error if the user ever runs with --trust-remote-code.
        return mentions
    for node in _imported_nodes(tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = posixpath.join(folder, *[".."] * (node.level - 1))
            modules = [".".join(filter(None, [node.module, alias.name])) for alias in node.names]
            for module in filter(None, [node.module, *modules]):
                mentions.imports.update(module_files(base, module))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            mentions.strings.add(node.value)
        elif isinstance(node, ast.Attribute):
            mentions.attributes.add(node.attr)
    return mentions


def _imported_nodes(tree: ast.Module) -> Iterator[ast.AST]:
    """Yield the nodes that an import can run, skipping any `if __name__ == "__main__"` block."""
    for statement in tree.body:
        if not (isinstance(statement, ast.If) and "'__main__'" in ast.unparse(statement.test)):
            yield from ast.walk(statement)
