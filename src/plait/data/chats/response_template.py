"""Infers a response template, by which transformers parses a reply, from how a chat template writes a made-up call."""

import json
import re
from contextlib import suppress
from typing import Any

NAME, ARGUMENTS = "qzjxname", {"qzjxa": "qzjxtext", "qzjxb": 7}
_KEY, _VALUE = next(iter(ARGUMENTS.items()))

_TAG = r"<[^<>]+>|\[[A-Z_]+\]"
_TRANSFORM = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


def infer_response_template(reply: str) -> dict[str, Any] | None:
    """`reply` calls `NAME` with `ARGUMENTS`, and lacks its stop token. The result is a guess, to be tried on it."""
    if not re.search(f"{NAME}.*{_KEY}.*{_VALUE}", reply, re.DOTALL):
        return None
    if not (calls := _as_json(reply) or _with_json_arguments(reply) or _with_tagged_arguments(reply)):
        return None
    fields = {"tool_calls": calls | {"repeats": True}, "content": {"repeats": True, "join": "\n"}}
    return {"start_anchor_pattern": r"\Z", "fields": fields}


def _as_json(reply: str) -> dict[str, Any] | None:
    """As in `<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>`, or in a list, or without tags."""
    for start in re.finditer(r"[\[{]", reply[: reply.rindex(NAME)]):
        with suppress(ValueError):
            end = json.JSONDecoder().raw_decode(reply, start.start())[1]
            tag = _from_last_tag(reply[: start.start()])
            opening = _loosely(tag) if tag else rf"\A\s*(?:{_TAG})?(?=\s*{re.escape(start[0])})"
            return {"open_pattern": opening, "close_pattern": _closing(reply[end:], tag), "content": "json"}
    return None


def _with_json_arguments(reply: str) -> dict[str, Any] | None:
    """As in `[TOOL_CALLS]add[ARGS]{"a": 1}`. The keys may lack quotes, and strings may have other ones."""
    found = re.fullmatch(rf'(.*){NAME}(.*)\{{\s*"?{_KEY}"?: ?(.+?){_VALUE}.*\}}(.*)', reply, re.DOTALL)
    if not (found and (tag := _from_last_tag(found[1]))):
        return None
    return {
        "open_pattern": _opening(tag, found[2]),
        "close_pattern": _closing(found[4], tag),
        "content": "json",
        "content_args": {} if found[3] == '"' else {"unquoted_keys": True, "string_delims": [[found[3]] * 2]},
        "transform": _TRANSFORM,
    }


def _with_tagged_arguments(reply: str) -> dict[str, Any] | None:
    """As in `<function=add><parameter=a>1</parameter></function>`."""
    found = re.fullmatch(rf"(.*){NAME}(.*)(<.*?){_KEY}(.*){_VALUE}\s*({_TAG}).*\5(.*)", reply, re.DOTALL)
    if not (found and (tag := _from_last_tag(found[1]))):
        return None
    # Some say whether the value is a string, which the tool's schema does as well.
    key = _loosely(found[3]) + r"(?P<key>[\w.-]+)" + _loosely(found[4]).replace("true", "(?:true|false)")
    return {
        "open_pattern": _opening(tag, found[2]),
        "close_pattern": _closing(found[6], tag),
        "content": "xml-inline",
        "content_args": {"tag_pattern": rf"{key}\n?(?P<value>.*?)\n?{re.escape(found[5])}"},
        "transform": _TRANSFORM,
    }


def _from_last_tag(text: str) -> str:
    """The tag may be unfinished, as `<function=` is."""
    found = re.fullmatch(r".*((?:<|\[[A-Z_]+\]).*)", text, re.DOTALL)
    return found[1] if found else ""


def _opening(before_name: str, after_name: str) -> str:
    return rf"{_loosely(before_name)}\s*(?P<name>[\w.-]++)\s*{_loosely(after_name)}"


def _closing(after: str, opening: str) -> str:
    """Without a tag that closes it, a call ends at the next one, or with the reply."""
    if tag := re.search(_TAG, after):
        return _loosely(after[: tag.end()])
    return rf"(?={_loosely(opening)})|\Z" if opening else r"\Z"


def _loosely(text: str) -> str:
    return r"\s*".join(map(re.escape, text.split()))
