"""Reading a config file into plain dicts, lists and values."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import json5
import yaml

from plait.errors import Refusal, first_line
from plait.tools.convert.python_source import parse_python
from plait.tools.convert.quoting import quoted
from plait.training.bounds import check_separators, check_size, check_yaml, prefix_errors, read_text


def is_python(path: Path) -> bool:
    return path.suffix.lower() == ".py"


def read_tree(path: Path) -> dict[str, Any]:
    with prefix_errors(quoted(path)):
        text = read_text(path)
        tree = _parser(path, text)(text) if text.strip() else None
        check_size(tree)
    if not tree or not isinstance(tree, dict):
        raise Refusal(
            f"{quoted(path)} holds no settings. Give DeepSpeed JSON, Accelerate YAML or a ColossalAI .py file."
        )
    return tree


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
        return json.loads(text, object_pairs_hook=_without_repeats, parse_int=_as_written)
    try:
        return json5.loads(text, object_pairs_hook=_without_repeats, parse_int=_as_written)
    except ValueError as error:
        if place := re.match(r"<string>:(\d+) (.*)", str(error), re.DOTALL):
            raise Refusal(f"line {place[1]} is not JSON: {quoted(place[2])}") from None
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
        raise Refusal(f"it is not YAML in UTF-8: {quoted(first_line(error))}") from None
    return _plain(root) if root else None


def _yaml_cause(error: yaml.MarkedYAMLError, lines_so_far: list[str]) -> str:
    """Blanks that look like spaces get a name. PyYAML trips over a no-break space only in the line after it."""
    problem = " ".join(filter(None, (error.context, error.problem)))
    if repr("\t") in problem:
        return "it has a tab, where YAML takes only spaces"
    if any("\N{NO-BREAK SPACE}" in line for line in lines_so_far[-2:]):
        return "it or the line before has a no-break space, where YAML takes only plain ones"
    return quoted(problem)


def _plain(node: yaml.Node) -> Any:
    """Scalars stay text until their key says what they are: YAML 1.1 would take `no` for false, but 1e-4 for text."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_plain(child) for child in node.value]
    if not all(isinstance(key, yaml.ScalarNode) for key, _ in node.value):
        raise Refusal(f"a key from line {node.start_mark.line + 1} on is no plain name. Fill in any {{{{ template }}}}")
    mapping = _without_repeats((key.value, _plain(value)) for key, value in node.value)
    merged = mapping.pop("<<", [])
    for base in merged if isinstance(merged, list) else [merged]:
        if not isinstance(base, dict):
            raise Refusal(f"a << from line {node.start_mark.line + 1} on merges something that is no section")
        mapping = base | mapping
    return mapping


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Of two values for one key, nobody can tell which was meant."""
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping and mapping[key] != value:
            raise Refusal(f"{quoted(key)} is given twice, with different values. Keep one")
        mapping[key] = value
    return mapping
