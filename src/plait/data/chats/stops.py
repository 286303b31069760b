"""The tokens with which a model ends its replies under a template, as made-up chats show them."""

import re
from collections.abc import Callable, Iterable

from plait.data.chats.dialect import QUESTION, STAND_IN, calling, result
from plait.data.chats.messages import REASONING, Message, make_message
from plait.data.chats.overlap import shared_start

_REPLY, _CALL = make_message("assistant", STAND_IN), calling({"key": STAND_IN})


class Stops:
    def __init__(self, tried: Callable[..., str], added: Iterable[str], eos: str | None) -> None:
        self._tried, self._eos = tried, eos
        self._known = [token for token in (*added, eos) if token and token.strip()]
        # What a reply goes on after can't stop it: gpt-oss ends its thoughts with the mark that ends earlier turns.
        long_replies = _REPLY | {REASONING: STAND_IN}, calling({"key": STAND_IN}, 2)
        inner = (gap for reply in long_replies for gap in tried([QUESTION, reply]).split(STAND_IN)[1:-1])
        self._inner = {token for gap in inner for token in self._tokens_in(gap)} - {eos}
        self.after_text, in_history = self._of_text()
        self.after_calls = self._of_calls([self.after_text, in_history, eos])
        stops = self.after_text, in_history, self.after_calls, eos
        self.tokens = [token for token in dict.fromkeys(stops) if token]

    def first_in(self, text: str) -> tuple[int, int] | None:
        """Where it begins and ends."""
        found = [(place, place + len(token)) for token in self.tokens if (place := text.find(token)) >= 0]
        return min(found, default=None)

    def _of_text(self) -> tuple[str | None, str | None]:
        """The mark after the last reply, and the one after earlier replies."""
        last, earlier = self._after(_REPLY), self._after(_REPLY, make_message("user", STAND_IN))
        if shared := self._candidates(last[: shared_start(last, earlier)]):
            always_prompts = self._tried([QUESTION, _REPLY], prompting=True) == self._tried([QUESTION, _REPLY])
            return self._eos if self._eos in shared else shared[0 if always_prompts else -1], None
        following = next((token for token in self._tokens_in(earlier)[:1] if token not in self._inner), None)
        if own := self._candidates(last):
            is_next_turn = not (following and earlier.partition(following)[2].strip())
            return own[0], None if is_next_turn else following
        return following or self._eos, None  # as with GLM, the next speaker's mark ends a reply

    def _of_calls(self, of_text: list[str | None]) -> str | None:
        second = _CALL | {"tool_calls": calling({})["tool_calls"] + _CALL["tool_calls"]}  # R1 ends no single call
        answered = (self._after(reply, result(STAND_IN)) for reply in (second, _CALL))
        tokens = self._candidates(next(filter(None, answered), "") or self._after(_CALL))
        return next((token for token in (*(own for own in tokens if own in of_text), *tokens)), self.after_text)

    def _after(self, reply: Message, *following: Message) -> str:
        """The template's text after a reply, up to that of the next message."""
        gaps = self._tried([QUESTION, reply, *following]).split(STAND_IN)
        return gaps[1] if len(gaps) == 2 + len(following) else ""

    def _candidates(self, text: str) -> list[str]:
        return [token for token in self._tokens_in(text) if token not in self._inner]

    def _tokens_in(self, text: str) -> list[str]:
        known = sorted((token for token in self._known if token in text), key=len, reverse=True)
        return re.findall("|".join(map(re.escape, known)), text) if known else []
