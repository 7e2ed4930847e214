"""What a model's own Python imports and mentions. The code is parsed, and never run."""

import ast
import posixpath
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

# transformers finds imports with this pattern, and needs the file even if it matches in a string.
_RELATIVE_IMPORT = re.compile(rb"^\s*from\s+\.(\w+)\s+import", re.MULTILINE)


@dataclass
class Mentions:
    # The files that its relative imports could mean. Not all of them exist.
    imports: set[str] = field(default_factory=set)
    strings: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)


def module_files(folder: str, module: str) -> list[str]:
    """The files that importing a dotted name from `folder` would run, if they exist."""
    steps = module.split(".")
    paths = [posixpath.join(folder, *steps[: end + 1]) for end in range(len(steps))]
    return [f"{paths[-1]}.py", *(f"{path}/__init__.py" for path in paths)]


def read_mentions(name: str, code: bytes) -> Mentions:
    folder, found = posixpath.dirname(name), Mentions()
    for module in _RELATIVE_IMPORT.findall(code):
        found.imports.update(module_files(folder, module.decode()))
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(code)
    except (SyntaxError, ValueError, RecursionError):
        # The loader reports this, if the code is ever trusted.
        return found
    for node in _imported_nodes(tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = posixpath.join(folder, *[".."] * (node.level - 1))
            modules = [".".join(filter(None, [node.module, one.name])) for one in node.names]
            for module in filter(None, [node.module, *modules]):
                found.imports.update(module_files(base, module))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            found.strings.add(node.value)
        elif isinstance(node, ast.Attribute):
            found.attributes.add(node.attr)
    return found


def _imported_nodes(tree: ast.Module) -> Iterator[ast.AST]:
    """A loader never runs the block under `if __name__ == "__main__"`."""
    for statement in tree.body:
        if not (isinstance(statement, ast.If) and "'__main__'" in ast.unparse(statement.test)):
            yield from ast.walk(statement)
