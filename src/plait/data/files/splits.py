"""Which split a source asks for, and which one a name speaks of."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from plait.errors import Refusal, list_some

_TRAIN = ("train", "training")
_EVAL = ("validation", "valid", "val", "dev", "eval", "evaluation", "test", "testing")  # the most fitting first


@dataclass(frozen=True)
class SplitRequest:
    key: str
    name: str | None

    @property
    def is_training(self) -> bool:
        return self.wanted[0] == "train"

    @property
    def wanted(self) -> tuple[str, ...]:
        if self.name:
            return (self.name,)
        return _EVAL if self.key.startswith("data.eval") else _TRAIN

    def word_in(self, name: str) -> str | None:
        """The split of `gsm8k_train-01.jsonl` or `test/part0.csv`. The last word counts: it is the most specific."""
        if self.name and re.search(_as_word(re.escape(self.name)), name, re.IGNORECASE):
            return self.name
        words = re.findall(_as_word("|".join(_TRAIN + _EVAL)), name.lower())
        return words[-1] if words else None

    def among(self, place: str, splits: Collection[str]) -> str:
        for word in self.wanted:
            if word in splits:
                return word
        raise Refusal(
            f"{place} has no split named {self.name or self.wanted[0]}. "
            f"It has {list_some(sorted(splits), 12) or 'none'}: name one as its `split`."
        )


def _as_word(pattern: str) -> str:
    return rf"(?<![a-z])(?:{pattern})(?![a-z])"
