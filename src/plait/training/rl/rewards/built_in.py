"""The rewards that a recipe names without a file."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Collection
from math import isfinite
from typing import TYPE_CHECKING, Any

from numpy import format_float_positional

from plait.config import extras
from plait.config.recipe import RewardSource
from plait.config.reward_options import BUILT_IN_REWARDS
from plait.data.chats.messages import REASONING_KEYS
from plait.errors import Refusal, list_some
from plait.training.rl.rewards.math_checker import MathChecker

if TYPE_CHECKING:
    from plait.training.rl.rewards.rewards import Completions, Scores

log = logging.getLogger("plait")

_ANSWER_COLUMNS = ("answer", "solution")
_FINAL_ANSWER = re.compile(r"####[ \t]*(\S[^\n]*)\Z")
"""GSM8K's solutions end in such a line."""
_COMMA_NUMBER = re.compile(r"(?<!\d)(?<!\d[.,])([1-9]\d{0,2}(?:\.\d{3})+|\d+)(?:,|\{,\})(\d+)(?![.,]?\d)")
"""Such as 2,5 or 1.234,5 or LaTeX's 2{,}5. Neither 1,234,567 nor 1,234.5 is one."""
_THINK, _END_THINK = "<think>", "</think>"


def open_built_in(source: RewardSource, columns: Collection[str]) -> Callable[[Completions], Scores]:
    """Refuses a reward whose library or column is missing. It costs nothing until it is called."""
    options = BUILT_IN_REWARDS[source.name].model_validate(source.model_extra).model_dump()
    if "column" in options:
        wanted = [options["column"]] if options["column"] else _ANSWER_COLUMNS
        options["column"] = next((name for name in _in_any_case(wanted, columns) if name in columns), None)
        if options["column"] is None:
            raise Refusal(
                f"The reward {source.name} reads the right answer from the column {' or '.join(wanted)}, but the data "
                f"has {list_some(list(columns), 20)}. Name one, as in {{name: {source.name}, column: COLUMN}}."
            )
    return _MAKERS[source.name](**options)


def _in_any_case(wanted: Collection[str], columns: Collection[str]) -> list[str]:
    """A spreadsheet's header may be `Answer`."""
    return [*wanted, *(name for own in wanted for name in columns if name.casefold() == own.casefold())]


def _replies(completions: Completions) -> list[str]:
    replies = list(completions.replies)
    for index, (*_, last) in enumerate(completions.messages):
        # With tools, parsing has taken the thinking out of its tags.
        if (thinking := next((last[key] for key in REASONING_KEYS if last.get(key) is not None), None)) is not None:
            opening = "" if _opens_thinking(completions.rows[index].text) else _THINK
            replies[index] = f"{opening}{thinking}{_END_THINK}{replies[index]}"
    return replies


def _opens_thinking(prompt: str) -> bool:
    """Some templates write the opening tag for the model."""
    return prompt.rstrip().endswith(_THINK)


def _math_answer(column: str, decimal_comma: bool | None) -> Callable[[Completions], Scores]:
    extras.require("math_verify", "The reward math_answer")
    return _against_column(column, _reading_commas(MathChecker(), decimal_comma))


def _exact_match(
    column: str, pattern: str | None, ignore_case: bool, decimal_comma: bool | None
) -> Callable[[Completions], Scores]:
    def is_equal(right: str, given: str) -> bool:
        return right.casefold() == given.casefold() if ignore_case else right == given

    def matches(right: str, reply: str) -> bool:
        if pattern:
            if not (found := list(re.finditer(pattern, reply, re.DOTALL))):
                return False
            reply = found[-1][1 if found[-1].re.groups else 0] or ""
        return is_right(right, reply.strip())

    is_right = _reading_commas(is_equal, decimal_comma)
    return _against_column(column, matches)


def _reading_commas(is_right: Callable[[str, str], bool], decimal_comma: bool | None) -> Callable[[str, str], bool]:
    """2,5 may be a number or a list, and 2,125 is either of two numbers. So only the option makes a comma decimal."""
    should_warn = decimal_comma is None

    def compare(right: str, reply: str) -> bool:
        nonlocal should_warn
        with_points = _with_decimal_points(right), _with_decimal_points(reply)
        if decimal_comma:
            return is_right(*with_points)
        if is_right(right, reply):
            return True
        if should_warn and with_points != (right, reply) and is_right(*with_points):
            should_warn = False
            log.warning(
                "The completion %r scores 0 against %r, but would be right if commas were decimal. If they are, give "
                "the reward `decimal_comma: true`. If they aren't, `decimal_comma: false` ends this warning.",
                *(reply[-200:], right[-200:]),
            )
        return False

    return compare


def _with_decimal_points(text: str) -> str:
    return _COMMA_NUMBER.sub(lambda found: f"{found[1].replace('.', '')}.{found[2]}", text)


def _against_column(column: str, is_right: Callable[[str, str], bool]) -> Callable[[Completions], Scores]:
    """The column has an answer or a list of right ones. Only what follows the model's thinking counts."""

    def score(given: Any, reply: str, is_thinking: bool) -> float | None:
        if given is None:
            return None
        _, closed, reply = reply.rpartition(_END_THINK)
        if _THINK in reply or (is_thinking and not closed):
            return 0.0
        rights = (text for own in (given if isinstance(given, list) else [given]) for text in _spellings(own))
        return float(any(is_right(own, reply) for own in rights))

    # With tools, a reply that is parsed doesn't tell whether it has closed an empty block.
    return lambda completions: [
        score(row.columns.get(column), reply, _opens_thinking(row.text) and not completions.messages)
        for row, reply in zip(completions.rows, _replies(completions), strict=True)
    ]


def _spellings(answer: Any) -> list[str]:
    """A blank has none, or an empty reply would be right. Tables turn 18 into 18.0, and 1e-05 isn't LaTeX."""
    if isinstance(answer, float):
        texts = {format_float_positional(answer, trim="-"), format_float_positional(answer, trim="0")}
        return sorted(texts) if isfinite(answer) else []
    text = "" if answer is None else str(answer).strip()
    return [found[1] if (found := _FINAL_ANSWER.search(text)) else text] if text else []


def _regex(pattern: str) -> Callable[[Completions], Scores]:
    return lambda completions: [
        float(bool(re.search(pattern, own.strip(), re.DOTALL))) for own in _replies(completions)
    ]


def _think_format() -> Callable[[Completions], Scores]:
    def score(prompt: str, reply: str) -> float:
        text = _THINK + reply if _opens_thinking(prompt) else reply.lstrip()
        return float(text.startswith(_THINK) and text.count(_THINK) == text.count(_END_THINK) == 1)

    return lambda completions: [
        score(row.text, reply) for row, reply in zip(completions.rows, _replies(completions), strict=True)
    ]


def _soft_overlong(max_completion_len: int, soft_punish_cache: int) -> Callable[[Completions], Scores]:
    """Equation 13 of DAPO (Yu et al., 2025)."""

    def score(length: int) -> float:
        room = max_completion_len - soft_punish_cache - length
        return 0.0 if room >= 0 else -1.0 if length > max_completion_len else room / soft_punish_cache

    return lambda completions: [score(len(ids)) for ids in completions.ids]


_MAKERS: dict[str, Callable[..., Callable[[Completions], Scores]]] = {
    "math_answer": _math_answer,
    "exact_match": _exact_match,
    "regex": _regex,
    "think_format": _think_format,
    "soft_overlong": _soft_overlong,
}
