"""Parses a JSON, YAML or Python config into plain dicts, lists and values. A Python file is never run."""

import ast
import json
import operator
import re
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import json5
import yaml

from plait.config.loading import TOO_DEEP, TOO_MANY, check_separators, check_size, check_yaml, prefix_errors, read_text
from plait.errors import Refusal, first_line
from plait.limits import SETTINGS_VALUES

_MOST_CHARACTERS = 200

_LARGEST = 2**128
_LARGEST_EXPONENT = 128
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, exponent: base**exponent if abs(exponent) <= _LARGEST_EXPONENT else None,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"int": int, "float": float, "min": min, "max": max}


def read_tree(path: Path) -> dict[str, Any]:
    """Parse a config file, within the limits on settings."""
    with prefix_errors(quote(path)):
        text = read_text(path)
        tree = _parser(path, text)(text) if text.strip() else None
        check_size(tree)
    if not tree or not isinstance(tree, dict):
        raise Refusal(
            f"{quote(path)} holds no settings. Give a trainer's YAML, DeepSpeed JSON or a ColossalAI .py file."
        )
    return tree


def is_python(path: Path) -> bool:
    return path.suffix.lower() == ".py"


def quote(value: Any) -> str:
    """Return one short line without control characters, so that it can't pass for a message or steer the terminal."""
    text = str(value)
    text = (
        text if len(text) <= _MOST_CHARACTERS else f"{text[: _MOST_CHARACTERS // 2]}...{text[-_MOST_CHARACTERS // 2 :]}"
    )
    return text if text and text.isprintable() else repr(text)


def _parser(path: Path, text: str) -> Callable[[str], Any]:
    if is_python(path):
        return parse_python
    suffix = path.suffix.lower()
    is_json = suffix.startswith(".json") or (suffix not in (".yaml", ".yml") and text.lstrip().startswith(("{", "/")))
    return _parse_json if is_json else _parse_yaml


def _parse_json(text: str) -> Any:
    """JSON5 is JSON with the comments and trailing commas that people leave in it."""
    check_separators(text)
    with suppress(json.JSONDecodeError):  # json5 is a hundred times as slow
        return json.loads(text, object_pairs_hook=_dict_without_duplicates, parse_int=_as_written)
    try:
        return json5.loads(text, object_pairs_hook=_dict_without_duplicates, parse_int=_as_written)
    except ValueError as error:
        if place := re.match(r"<string>:(\d+) (.*)", str(error), re.DOTALL):
            raise Refusal(f"line {place[1]} is not JSON: {quote(place[2])}") from None
        raise Refusal(str(error)) from None


def _as_written(digits: str, base: int = 10) -> str:
    """Python can't print an integer of thousands of digits, which a message may have to."""
    return digits


def _parse_yaml(text: str) -> Any:
    try:
        check_yaml(text)
        root = yaml.compose(text, yaml.SafeLoader)
    except Refusal:
        raise
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise Refusal(f"line {line} is not YAML: {_yaml_cause(error, text.splitlines()[:line])}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise Refusal(f"it is not YAML in UTF-8: {quote(first_line(error))}") from None
    return _from_yaml_node(root) if root else None


def _yaml_cause(error: yaml.MarkedYAMLError, lines_so_far: list[str]) -> str:
    """Blanks that look like spaces get a name. PyYAML trips over a no-break space only in the line after it."""
    problem = " ".join(filter(None, (error.context, error.problem)))
    if repr("\t") in problem:
        return "it has a tab, where YAML takes only spaces"
    settings = [line for line in lines_so_far if line.strip() and not line.lstrip().startswith("#")]
    if any("\N{NO-BREAK SPACE}" in line for line in settings[-2:]):
        return "it or the line before has a no-break space, where YAML takes only plain ones"
    return quote(problem)


def _from_yaml_node(node: yaml.Node) -> Any:
    """Scalars stay text until their key says what they are: YAML 1.1 would take `no` for false, but 1e-4 for text."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_from_yaml_node(child) for child in node.value]
    if not all(isinstance(key, yaml.ScalarNode) for key, _ in node.value):
        raise Refusal(f"a key from line {node.start_mark.line + 1} on is no plain name. Fill in any {{{{ template }}}}")
    mapping = _dict_without_duplicates((key.value, _from_yaml_node(value)) for key, value in node.value)
    merged = mapping.pop("<<", [])
    for base in merged if isinstance(merged, list) else [merged]:
        if not isinstance(base, dict):
            raise Refusal(f"a << from line {node.start_mark.line + 1} on merges something that is no section")
        mapping = base | mapping
    return mapping


def _dict_without_duplicates(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Of two values for one key, nobody can tell which was meant."""
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping and mapping[key] != value:
            raise Refusal(f"{quote(key)} is given twice, with different values. Keep one")
        mapping[key] = value
    return mapping


@dataclass(frozen=True)
class RuntimeValue:
    """A value that only running the file would give."""

    line: int = field(compare=False)
    name: str | None = None
    """The name of something imported, such as the NAIVE of `AMP_TYPE.NAIVE`."""

    def __repr__(self) -> str:
        return self.name or "..."


def parse_python(text: str) -> dict[str, Any]:
    """Return the file's variables. A call becomes a dict of its keywords and its `type`. A plugin is under `plugin`."""
    check_separators(text)
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(text)
    except (SyntaxError, ValueError) as error:
        line = f"line {error.lineno}" if isinstance(error, SyntaxError) and error.lineno else "it"
        raise Refusal(f"{line} is not Python: {quote(error.args[0])}") from None
    except MemoryError:  # how the parser says that its stack is full
        raise Refusal(TOO_DEEP) from None
    evaluator = _ConstantEvaluator()
    for statement in module.body:
        evaluator.read(statement)
    return evaluator.variables | _find_plugin(module, evaluator)


def _find_plugin(module: ast.Module, evaluator: "_ConstantEvaluator") -> dict[str, Any]:
    calls = [node for node in ast.walk(module) if isinstance(node, ast.Call) and _callee_name(node).endswith("Plugin")]
    if len(calls) > 1:
        lines = quote(", ".join(map(str, sorted(call.lineno for call in calls))))
        raise Refusal(f"it makes several plugins, in lines {lines}. Convert a copy that has only the one that you use")
    if not calls:
        return {}
    if calls[0] not in evaluator.calls:
        # It is in a function or a branch, whose own variables hide those of the file.
        home = next(statement for statement in module.body if calls[0] in ast.walk(statement))
        scope = _ConstantEvaluator(
            evaluator.variables | dict.fromkeys(_bound_names(home), RuntimeValue(calls[0].lineno)), evaluator.imported
        )
        return {"plugin": scope.value(calls[0])}
    return {"plugin": evaluator.calls[calls[0]]}


def _callee_name(call: ast.Call) -> str:
    return getattr(call.func, "id", None) or getattr(call.func, "attr", "")


def _root(node: ast.AST) -> str | None:
    """Return the `a` of `a.b["c"]`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def _bound_names(statement: ast.AST) -> list[str]:
    names = (
        node.arg if isinstance(node, ast.arg) else _root(node)
        for node in ast.walk(statement)
        if isinstance(node, ast.arg) or isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
    )
    return [name for name in names if name]


@dataclass
class _ConstantEvaluator:
    """Evaluates the constants of a Python file from its syntax tree."""

    variables: dict[str, Any] = field(default_factory=dict)
    imported: dict[str, str] = field(default_factory=dict)
    """The original of each name that an import changed."""
    calls: dict[ast.Call, Any] = field(default_factory=dict)
    entries: int = 0

    def read(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign(targets=targets, value=node):
                value = self.value(node)
                for target in targets:
                    self._assign(target, value)
            case ast.AnnAssign(target=target, value=node):
                if node:
                    self._assign(target, self.value(node))
            case ast.AugAssign(target=target, op=op, value=node):
                self._assign(target, self._calculate(_OPERATORS.get(type(op)), [target, node], statement.lineno))
            case ast.ImportFrom(module=module, names=[ast.alias(name="*")]):
                self.variables[f"from {module} import *"] = RuntimeValue(statement.lineno)
            case ast.Import(names=names) | ast.ImportFrom(names=names):
                self.imported |= {alias.asname: alias.name for alias in names if alias.asname}
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                pass
            case _:
                self._forget(statement, statement.lineno)

    def _forget(self, node: ast.AST, line: int) -> None:
        """What a branch, a loop or a method such as `update` may have changed is no longer known."""
        owners = (_root(call.func) for call in ast.walk(node) if isinstance(call, ast.Call))
        changed = [name for name in owners if name in self.variables]
        self.variables |= {name: RuntimeValue(line) for name in (*_bound_names(node), *changed) if name}

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(id=name):
                self.variables[name] = value
            case ast.Tuple(elts=targets) if isinstance(value, list) and len(value) == len(targets):
                for inner, inner_value in zip(targets, value, strict=True):
                    self._assign(inner, inner_value)
            case ast.Subscript(slice=ast.Constant(value=str(key))) if isinstance(
                owner := self.value(target.value), dict
            ):
                owner[key] = value
            case _:
                self._forget(target, target.lineno)

    def value(self, node: ast.expr) -> Any:
        unknown = RuntimeValue(node.lineno)
        match node:
            case ast.Constant(value=value):
                return value if isinstance(value, str | bool | None) or _is_number(value) else unknown
            case ast.Name(id=name):
                return self.variables.get(name, RuntimeValue(node.lineno, self.imported.get(name, name)))
            case ast.Attribute(attr=name) if (root := _root(node)) and root not in self.variables:
                return RuntimeValue(node.lineno, name)
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [self.value(item) for item in items]
            case ast.Dict(keys=keys, values=values):
                names = [self._key(key) if key else None for key in keys]
                return self._section(list(zip(names, values, strict=True)), unknown)
            case ast.Subscript(value=owner, slice=ast.Constant(value=str() | int() as key)):
                try:
                    return self.value(owner)[key]
                except (LookupError, TypeError):
                    return unknown
            case ast.BinOp(left=left, op=op, right=right):
                return self._calculate(_OPERATORS.get(type(op)), [left, right], node.lineno)
            case ast.UnaryOp(op=sign, operand=operand):
                return self._calculate(_OPERATORS.get(type(sign)), [operand], node.lineno)
            case ast.Call():
                self.calls[node] = self._call(node)
                return self.calls[node]
        return unknown

    def _key(self, node: ast.expr) -> str:
        key = self.value(node)
        return "..." if isinstance(key, list | dict) else str(key)

    def _call(self, call: ast.Call) -> Any:
        name, unknown = _callee_name(call), RuntimeValue(call.lineno)
        name = self.imported.get(name, name)
        if name in _FUNCTIONS and not call.keywords:
            return self._calculate(_FUNCTIONS[name], call.args, call.lineno)
        keywords: list[tuple[str | None, ast.expr]] = [(keyword.arg, keyword.value) for keyword in call.keywords]
        if name in ("dict", "Config"):
            return self._section([*((None, base) for base in call.args), *keywords], unknown)
        if not name[:1].isupper():  # only classes are settings
            return unknown
        keywords += [(f"argument_{place}", argument) for place, argument in enumerate(call.args, 1)]
        section = self._section(keywords, unknown)
        return {"type": RuntimeValue(call.lineno, name), **section} if isinstance(section, dict) else unknown

    def _section(
        self, items: list[tuple[str | None, ast.expr]], unknown: RuntimeValue
    ) -> dict[str, Any] | RuntimeValue:
        """An item without a key is unpacked. As in Python, a later key wins."""
        section: dict[str, Any] = {}
        for key, node in items:
            value = self.value(node)
            if key is None and not isinstance(value, dict):
                return unknown
            added = value if key is None else {key: value}
            self.entries += len(added)
            if self.entries > SETTINGS_VALUES:
                raise Refusal(TOO_MANY)
            section |= added
        return section

    def _calculate(self, function: Callable[..., Any] | None, operands: list[ast.expr], line: int) -> Any:
        numbers = [self.value(operand) for operand in operands]
        try:
            result = function(*numbers) if function and all(map(_is_number, numbers)) else None
        except (ArithmeticError, TypeError):
            result = None
        return result if _is_number(result) else RuntimeValue(line)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= _LARGEST
