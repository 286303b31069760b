"""Keeping the tensor ranks of one model in step through a user's function, whose reads of `out` are collectives."""

import torch

from plait.distributed.group import Group
from plait.errors import Refusal

_WORDS = ("logprobs", "entropy", "logits", "hidden", "nothing more", "failed")


class OtherRankFailed(Exception):
    """That rank reports its own error."""


class TPConsistencyCheck:
    """Once ranks have said different things, they say no more."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._error: Exception | None = None

    def announce(self, word: str) -> None:
        """Tell the others what this rank reads next."""
        if self._error is None and self._group.size > 1:
            said = [_WORDS[number] for number in self._group.gather(torch.tensor(_WORDS.index(word), device="cpu"))]
            if "failed" in said:
                self._error = OtherRankFailed()
            elif other := next((other for other in said if other != said[0]), None):
                self._error = Refusal(
                    f"A loss or score function reads {said[0]} of `out` on one tensor rank, and {other} on another. "
                    "These ranks compute each value together, so read the same on all, whatever engine.rank is."
                )
        if self._error is not None and word != "failed":
            raise self._error
