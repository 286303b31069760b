"""Reading a config file into plain dicts, lists and values."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import json5
import yaml

from plait.errors import Refusal, first_line
from plait.tools.convert.limits import MOST_BYTES, TOO_DEEP, check_extent, without_repeats
from plait.tools.convert.python_source import parse_python
from plait.tools.convert.quoting import quoted


def is_python(path: Path) -> bool:
    return path.suffix.lower() == ".py"


def read_tree(path: Path) -> dict[str, Any]:
    try:
        text = _read_text(path)
        tree = _parser(path, text)(text) if text.strip() else None
        check_extent(tree)
    except (Refusal, RecursionError) as error:
        raise Refusal(f"{quoted(path)}: {error if isinstance(error, Refusal) else TOO_DEEP}.") from None
    if not tree or not isinstance(tree, dict):
        raise Refusal(
            f"{quoted(path)} holds no settings. Give DeepSpeed JSON, Accelerate YAML or a ColossalAI .py file."
        )
    return tree


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise Refusal(error.strerror) from None
    if len(content) > MOST_BYTES:
        raise Refusal(f"it is larger than {MOST_BYTES // 1024} KiB, which is the limit for a config")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise Refusal(f"line {line} is not UTF-8. Save the file as UTF-8") from None


def _parser(path: Path, text: str) -> Callable[[str], Any]:
    if is_python(path):
        return parse_python
    suffix = path.suffix.lower()
    is_json = suffix.startswith(".json") or (suffix not in (".yaml", ".yml") and text.lstrip().startswith(("{", "/")))
    return _parse_json if is_json else _parse_yaml


def _parse_json(text: str) -> Any:
    """JSON5 is JSON with the comments and trailing commas that people leave in it."""
    try:
        return json5.loads(text, object_pairs_hook=without_repeats, parse_int=_as_written)
    except ValueError as error:
        if place := re.match(r"<string>:(\d+) (.*)", str(error), re.DOTALL):
            raise Refusal(f"line {place[1]} is not JSON: {quoted(place[2])}") from None
        raise Refusal(str(error)) from None


def _as_written(digits: str, base: int = 10) -> str:
    """Python can't print an integer of thousands of digits, which a message may have to."""
    return digits


def _parse_yaml(text: str) -> Any:
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise Refusal(f"line {line} is not YAML: {_yaml_cause(error, text.splitlines()[:line])}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise Refusal(f"it is not YAML in UTF-8: {quoted(first_line(error))}") from None
    check_extent(root, _nodes_inside)
    return _plain(root) if root else None


def _yaml_cause(error: yaml.MarkedYAMLError, lines_so_far: list[str]) -> str:
    """Blanks that look like spaces get a name. PyYAML trips over a no-break space only in the line after it."""
    problem = " ".join(filter(None, (error.context, error.problem)))
    if repr("\t") in problem:
        return "it has a tab, where YAML takes only spaces"
    if any("\N{NO-BREAK SPACE}" in line for line in lines_so_far[-2:]):
        return "it or the line before has a no-break space, where YAML takes only plain ones"
    return quoted(problem)


def _nodes_inside(node: yaml.Node | None) -> Iterable[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [value for _, value in node.value]
    return node.value if isinstance(node, yaml.SequenceNode) else ()


def _plain(node: yaml.Node) -> Any:
    """Scalars stay text until their key says what they are: YAML 1.1 would take `no` for false, but 1e-4 for text."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_plain(child) for child in node.value]
    if not all(isinstance(key, yaml.ScalarNode) for key, _ in node.value):
        raise Refusal(f"a key from line {node.start_mark.line + 1} on is no plain name. Fill in any {{{{ template }}}}")
    mapping = without_repeats((key.value, _plain(value)) for key, value in node.value)
    merged = mapping.pop("<<", [])
    for base in merged if isinstance(merged, list) else [merged]:
        if not isinstance(base, dict):
            raise Refusal(f"a << from line {node.start_mark.line + 1} on merges something that is no section")
        mapping = base | mapping
    return mapping
