"""Follows the constructors of vLLM's classes through their syntax trees, to the linears they build.

Building a model takes a config, which most architectures lack here, and shows one branch of each
condition. So nothing is run: an expression stands for all that it could be, of the few kinds of
value that matter (classes, functions, modules, the quantization config and None).
"""

import ast
import importlib
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from torch import nn
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.registry import ModelRegistry

QUANT_CONFIG, CHOSEN_BY_CONFIG = "the quantization config", "a model that the config chooses"
UNKNOWN = "anything else"
# Their constructors choose kernels, and build no linear.
_OPAQUE = ("fused_moe.", "quantization", "rotary_embedding", "layers.attention.", "layernorm")
_FOLLOWED = ("vllm.models.", "vllm.model_executor.models.", "vllm.model_executor.layers.")

Values = list[Any]
Arguments = dict[int | str, Values]


@dataclass(eq=False)
class Module:
    cls: type
    # A list's members are under "*".
    attributes: dict[str, Values] = field(default_factory=dict)
    # Of a linear, or of a layer's experts: what it may be given as its quantization config.
    quant_config: Values | None = None
    finished: bool = False

    def walk(self, *path: str) -> Iterator[tuple[tuple[str, ...], Any]]:
        yield path, self
        for name, values in self.attributes.items() if self.quant_config is None else ():
            for value in values:
                if value is CHOSEN_BY_CONFIG:
                    yield (*path, name), value
                elif isinstance(value, Module) and value is not self:
                    yield from value.walk(*path, name)


@dataclass(eq=False)
class Function:
    node: ast.FunctionDef | ast.Lambda
    module: str
    # The class that defines it, and the names that it closes over or has bound.
    owner: type | None = None
    names: dict[str, Values] = field(default_factory=dict)
    bound: Any = None


@dataclass(eq=False)
class Partial:
    callee: Any
    arguments: Arguments


@cache
def definitions(module: str) -> dict[str, Any]:
    nodes = ast.parse(Path(str(sys.modules[module].__file__)).read_text()).body
    return {node.name: node for node in nodes if isinstance(node, ast.ClassDef | ast.FunctionDef)}


def class_body(cls: type) -> list[ast.stmt]:
    node = cls.__module__.startswith(_FOLLOWED) and definitions(cls.__module__).get(cls.__name__)
    return node.body if node else []


@cache
def build(cls: type, arguments: tuple[tuple[int | str, tuple[Any, ...]], ...] = ()) -> Module:
    module = Module(cls, quant_config=[None] if issubclass(cls, nn.Linear) else None)
    if issubclass(cls, LinearBase) or not any(part in cls.__module__ for part in _OPAQUE):
        for init in _member(module, cls.__mro__, "__init__"):
            _call(init, {key: list(values) for key, values in arguments})
    module.finished = True
    return module


def _member(module: Module, classes: tuple[type, ...], name: str) -> Values:
    for cls in classes:
        for node in class_body(cls):
            if isinstance(node, ast.FunctionDef) and node.name == name:
                is_static = isinstance(vars(cls).get(name), staticmethod)
                return [Function(node, cls.__module__, cls, bound=None if is_static else module)]
        if name in vars(cls):
            return _real(vars(cls)[name])
    return []


def _real(value: Any) -> Values:
    if isinstance(value, dict):
        return [each for each in value.values() if inspect.isclass(each)]
    matters = inspect.isclass(value) or inspect.isfunction(value) or inspect.ismodule(value)
    return [value] if matters else []


_calling: list[ast.AST] = []


def _call(callee: Any, arguments: Arguments) -> Values:
    given = [value for values in arguments.values() for value in values]
    if getattr(callee, "__name__", "") in ("FusedMoEFactory", "FusedMoE", "RoutedExperts"):
        return [Module(object, quant_config=arguments.get("quant_config", [None]))]
    if inspect.isclass(callee) and issubclass(callee, ParallelLMHead):
        return [Module(ParallelLMHead, quant_config=arguments.get("quant_config", [None]))]
    if callee is VocabParallelEmbedding:
        return [Module(callee, quant_config=arguments.get("quant_config", [None]))]
    if callee in (nn.ModuleList, nn.ModuleDict, nn.Sequential):
        return [Module(callee, {"*": given})]
    if callee is partial:
        bound = {k - 1 if isinstance(k, int) else k: v for k, v in arguments.items() if k != 0}
        return [Partial(each, bound) for each in arguments[0]]
    if isinstance(callee, Partial):
        taken = sum(isinstance(key, int) for key in callee.arguments)
        later = {k + taken if isinstance(k, int) else k: v for k, v in arguments.items()}
        return _call(callee.callee, callee.arguments | later)
    if inspect.isclass(callee):
        # A module that is handed over belongs to the one that built it.
        kept = {k: tuple(v for v in vs if not isinstance(v, Module)) for k, vs in arguments.items()}
        cls: Any = callee
        return [build(cls, tuple(kept.items()))] if issubclass(cls, nn.Module) else []
    if inspect.isfunction(callee):
        home = callee.__module__
        followed = home.startswith(_FOLLOWED) and not any(part in home for part in _OPAQUE)
        if node := followed and definitions(home).get(callee.__name__):
            callee = Function(node, home)
    if not isinstance(callee, Function):
        return [UNKNOWN]
    if _calling.count(callee.node) > 1:
        return []
    _calling.append(callee.node)
    try:
        return _Frame(callee, arguments).run()
    finally:
        _calling.pop()


class _Frame:
    """One call of a function. A name holds all that was assigned to it, in any branch."""

    def __init__(self, function: Function, arguments: Arguments) -> None:
        self.function, self.names = function, dict(function.names)
        self.returned: Values = []
        signature, self.rest = function.node.args, dict(arguments)
        positional = [each.arg for each in (*signature.posonlyargs, *signature.args)]
        keywords = [each.arg for each in signature.kwonlyargs]
        defaults = dict(zip(keywords, signature.kw_defaults, strict=True))
        defaults |= zip(positional[::-1], signature.defaults[::-1], strict=False)
        if function.bound:
            self.names[positional.pop(0)] = [function.bound]
        for index, name in [*enumerate(positional), *((-1, name) for name in keywords)]:
            key: int | str = index if index in self.rest else name
            self.names[name] = self.rest.pop(key) if key in self.rest else self[defaults.get(name)]

    def run(self) -> Values:
        function = self.function
        if isinstance(function.node, ast.Lambda):
            return self[function.node.body]
        if function.owner is LinearBase and function.node.name == "__init__":
            function.bound.quant_config = self.names["quant_config"]
        else:
            for statement in function.node.body:
                self.execute(statement)
        return self.returned

    def execute(self, node: ast.AST) -> None:
        match node:
            case ast.Assign([*_, target], value) | ast.AnnAssign(target, _, value):
                self.assign(target, self[value])
            case ast.Return(value):
                self.returned += self[value]
            case ast.Expr(ast.Call(ast.Attribute(target, "append" | "extend"), [value])):
                self.assign(ast.Subscript(target, value), self[value])
            case ast.Expr(value):
                self[value]
            case ast.FunctionDef(name):
                self.names[name] = [self.closure(node)]
            case ast.ImportFrom(module, aliases, level):
                package = sys.modules[self.function.module].__package__
                with suppress(Exception):  # Another platform's kernels.
                    source = importlib.import_module("." * level + (module or ""), package)
                    for alias in aliases:
                        values = _real(getattr(source, alias.name))
                        self.assign(ast.Name(alias.asname or alias.name), values)
            case ast.stmt() | ast.ExceptHandler() | ast.match_case():
                for child in ast.iter_child_nodes(node):
                    self.execute(child)

    def assign(self, target: ast.expr, values: Values) -> None:
        def add(holder: dict[str, Values], name: str) -> None:
            holder[name] = list(dict.fromkeys([*holder.get(name, ()), *values]))

        match target:
            case ast.Name(name):
                add(self.names, name)
            case ast.Tuple([*_, last]):  # As `make_layers` returns them.
                self.assign(last, values)
            case ast.Attribute(owner, name):
                for module in self[owner]:
                    if isinstance(module, Module) and not module.finished:
                        add(module.attributes, name)
            case ast.Subscript(owner):
                lists = [m for m in self[owner] if isinstance(m, Module) and "*" in m.attributes]
                for module in lists:
                    add(module.attributes, "*")
                if not lists and isinstance(owner, ast.Name):
                    add(self.names, owner.id)

    def closure(self, node: ast.FunctionDef | ast.Lambda) -> Function:
        return Function(node, self.function.module, self.function.owner, self.names)

    def __getitem__(self, node: ast.AST | None) -> Values:
        """All that an expression could be. Only what is surely None may seem so."""
        return self.evaluate(node) or [UNKNOWN]

    def evaluate(self, node: ast.AST | None) -> Values:
        match node:
            case ast.Constant(None):
                return [None]
            case ast.Name(name) if name in self.names:
                return self.names[name]
            case ast.Name(name):
                return _real(vars(sys.modules[self.function.module]).get(name))
            case ast.Attribute(ast.Call(ast.Name("super")), name) if self.function.bound:
                classes = self.function.bound.cls.__mro__
                after = classes[classes.index(self.function.owner) + 1 :]
                return _member(self.function.bound, after, name)
            case ast.Attribute(owner, name):
                found = [value for each in self[owner] for value in self.attribute(each, name)]
                return found or [QUANT_CONFIG] * (name == "quant_config")
            case ast.Lambda():
                return [self.closure(node)]
            case ast.Call(ast.Name("init_vllm_registered_model"), _, keywords):
                named = [k.value for k in keywords if k.arg == "architectures"]
                match named:
                    case [ast.List([ast.Constant(str(name))])] if name in ModelRegistry.models:
                        return [build(ModelRegistry.models[name].load_model_cls())]
                return [CHOSEN_BY_CONFIG]
            case ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(name)), *_]):
                return self[ast.Attribute(owner, name)]
            case ast.Call(ast.Name("type"), [owner]):
                return self[owner]
            case ast.Call(ast.Attribute(owner, "get")) | ast.Subscript(owner):
                return self[owner]
            case ast.Call():
                return self.call(node)
            case ast.IfExp(_, body, orelse):
                return self[body] + self[orelse]
            case ast.Compare() | ast.JoinedStr() | ast.UnaryOp() | ast.comprehension() | None:
                return []
        return [value for child in ast.iter_child_nodes(node) for value in self.evaluate(child)]

    def attribute(self, owner: Any, name: str) -> Values:
        if isinstance(owner, Module):
            return owner.attributes.get(name) or _member(owner, owner.cls.__mro__, name)
        if inspect.isclass(owner) and (bound := self.function.bound) and name == "__init__":
            return _member(bound, owner.__mro__, name)  # `Parent.__init__(self, ...)`
        return _real(vars(owner).get(name)) if inspect.ismodule(owner) else []

    def call(self, node: ast.Call) -> Values:
        words = list(takewhile(lambda word: not isinstance(word, ast.Starred), node.args))
        is_cut = len(words) < len(node.args)
        if (
            words
            and getattr(node.func, "attr", "") == "__init__"
            and ast.unparse(words[0]) == "self"
        ):
            words = words[1:]
        arguments: Arguments = {index: self[word] for index, word in enumerate(words)}
        for keyword in node.keywords:
            if keyword.arg:
                arguments[keyword.arg] = self[keyword.value]
            elif (rest := self.function.node.args.kwarg) and rest.arg == ast.unparse(keyword.value):
                arguments |= {key: self.rest[key] for key in self.rest if isinstance(key, str)}
            else:
                is_cut = True
        if is_cut:  # It may be among the arguments that can't be told apart.
            arguments.setdefault("quant_config", [UNKNOWN])
        callees = [each for each in self[node.func] if each and not isinstance(each, Module | str)]
        if not callees and ast.unparse(node.func).endswith(("wrap_modules", "list", "cast")):
            return [value for values in arguments.values() for value in values]
        return list(dict.fromkeys(value for each in callees for value in _call(each, arguments)))
