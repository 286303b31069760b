"""Rewards from classifiers and from users' functions, the same on every rank."""

import asyncio
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Set
from dataclasses import dataclass
from functools import partial
from math import isfinite
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from plait.config.recipe import RewardSource, reward_sources
from plait.config.user_code import attribute_errors, load_object
from plait.config.values import is_code_reference
from plait.data.chats.messages import make_message
from plait.data.dataset import Prompt
from plait.distributed.sync import all_gather_call, run_on_rank0
from plait.errors import PlaitError, Refusal, list_some
from plait.training.rl.reward_classifier import RewardClassifier
from plait.training.rl.timeout import in_time

Scores = list[float | None]
"""`None` is for a completion that a function has no opinion on."""

_TEXTS_AT_ONCE = 16


@dataclass(frozen=True)
class Completions:
    rows: list[Prompt]
    texts: list[str]
    ids: list[list[int]]

    def only(self, place: int) -> "Completions":
        return Completions([self.rows[place]], [self.texts[place]], [self.ids[place]])

    def failure(self, place: int, what: str) -> PlaitError:
        row = self.rows[place]
        return PlaitError(
            f"{what}\nThe prompt, from {row.place}: {row.text[:1000]!r}\nIts completion: {self.texts[place][:1000]!r}"
        )


class _Judge(NamedTuple):
    name: str
    weight: float
    scores: Callable[[Completions], Scores]


class Rewards:
    def __init__(
        self,
        given: Any,
        columns: Collection[str],
        device: torch.device,
        trust_remote_code: bool,
        date: str | None = None,
    ) -> None:
        """`given` is a function, or as `ppo.reward`. `columns` are those of the data."""

        def judge(source: RewardSource) -> Callable[[Completions], Scores]:
            if is_code_reference(source.name):
                return _Function(load_object("reward", source.name, "function"), source.name, columns)
            return partial(_classified, RewardClassifier(source.name, source.label, device, trust_remote_code, date))

        if callable(given):
            name = getattr(given, "__name__", type(given).__name__)
            self._judges = [_Judge(name, 1.0, _Function(given, name, columns))]
        else:
            self._judges = [_Judge(source.name, source.weight, judge(source)) for source in reward_sources(given)]

    def __call__(self, completions: Completions) -> list[float]:
        totals = []
        for place, scores in enumerate(zip(*(judge.scores(completions) for judge in self._judges), strict=True)):
            given = [(judge, score) for judge, score in zip(self._judges, scores, strict=True) if score is not None]
            if not given:
                raise completions.failure(place, "Every reward is None for a completion. Let one give it a number.")
            for judge, score in given:
                if not isfinite(score):
                    raise completions.failure(place, f"The reward {judge.name} is {score}. It must be finite.")
            totals.append(sum(judge.weight * score for judge, score in given))
        return totals


def _classified(classifier: RewardClassifier, completions: Completions) -> Scores:
    """The ranks share out fixed runs of texts, so a score's rounding doesn't depend on how many they are."""
    texts = [classifier.text_of(row, text) for row, text in zip(completions.rows, completions.texts, strict=True)]
    firsts = range(0, len(texts), _TEXTS_AT_ONCE)
    own = firsts[dist.get_rank() :: dist.get_world_size()]
    everyones = all_gather_call(
        "reward", lambda: {first: classifier(texts[first : first + _TEXTS_AT_ONCE]) for first in own}
    )
    runs = {first: scores for found in everyones for first, scores in found.items()}
    return [score for first in firsts for score in runs[first]]


class _Function:
    """It runs on rank 0 alone and gets the whole batch, so it may keep state, draw at random or call a service."""

    def __init__(self, function: Callable[..., Any], reference: str, columns: Collection[str]) -> None:
        self._function, self._reference = function, reference
        offered, signature = ["prompts", "completions", "completion_ids", *columns], inspect.signature(function)
        takes_all = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
        self._takes = [name for name in offered if takes_all or name in signature.parameters]
        try:
            signature.bind(**dict.fromkeys(self._takes))
        except TypeError as error:
            raise Refusal(
                f"The reward {reference} can't be called: {error}. It can take "
                f"{list_some(offered, 20)}, each as a list."
            ) from None

    def __call__(self, completions: Completions) -> Scores:
        return run_on_rank0("reward", lambda: self._blamed(completions))

    def _blamed(self, completions: Completions) -> Scores:
        """To find the prompt at fault, each is tried alone."""
        try:
            return self._in_time(completions)
        except Refusal as of_all:
            for place in range(len(completions.rows)):
                try:
                    self._in_time(completions.only(place))
                except Refusal as error:
                    raise completions.failure(place, str(error)) from None
            raise completions.failure(
                0, f"{of_all}\nNo row fails when it is tried alone, so this is only the batch's first."
            ) from None

    def _in_time(self, completions: Completions) -> Scores:
        return in_time(f"The reward {self._reference}", partial(self._scores, completions))

    def _scores(self, completions: Completions) -> Scores:
        rows = completions.rows
        given = {key: [row.columns[key] for row in rows] for key in rows[0].columns}
        given["prompts"] = [row.messages or row.text for row in rows]
        given["completions"] = [
            [make_message("assistant", text)] if row.messages else text
            for row, text in zip(rows, completions.texts, strict=True)
        ]
        given |= {"completion_ids": [[*ids] for ids in completions.ids]}
        with attribute_errors("reward", self._reference, always=True):
            returned = self._called(**{key: given.get(key, [None] * len(rows)) for key in self._takes})
        try:
            scores = [None if score is None else _number(score) for score in _listed(returned)]
        except (TypeError, ValueError):
            scores = None
        if scores is None or len(scores) != len(rows):
            found = f"{str(returned)[:80]!r}" if scores is None else f"{len(scores)} rewards"
            raise Refusal(
                f"The reward {self._reference} returned {found} for {len(rows)} completion(s). "
                "Return a list with one number for each."
            )
        return scores

    def _called(self, **arguments: Any) -> Any:
        try:
            returned = self._function(**arguments)
            return asyncio.run(returned) if inspect.iscoroutine(returned) else returned
        except SystemExit as end:
            raise RuntimeError(f"it called sys.exit({end.code!r})") from end


def _listed(returned: Any) -> list[Any]:
    if isinstance(returned, Mapping | Set):
        raise TypeError
    return list(returned)


def _number(score: Any) -> float:
    if isinstance(score, str | Iterable) and not hasattr(score, "item"):
        raise TypeError
    return float(score)
