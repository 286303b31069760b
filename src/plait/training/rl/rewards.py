"""Scores completions with classifiers and with users' functions. Every rank gets the same rewards."""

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
from plait.training.rl.reward_images import IMAGES, with_pictures
from plait.training.rl.timeout import call_with_timeout

Scores = list[float | None]
"""A score is `None` for a completion that a function has no opinion on."""

_TEXTS_AT_ONCE = 16


@dataclass(frozen=True)
class Completions:
    rows: list[Prompt]
    texts: list[str]
    ids: list[list[int]]

    def only(self, index: int) -> "Completions":
        return Completions([self.rows[index]], [self.texts[index]], [self.ids[index]])

    def failure(self, index: int, what: str) -> PlaitError:
        row = self.rows[index]
        return PlaitError(
            f"{what}\nThe prompt, from {row.place}: {row.text[:1000]!r}\nIts completion: {self.texts[index][:1000]!r}"
        )


class _WeightedReward(NamedTuple):
    name: str
    weight: float
    scores: Callable[[Completions], Scores]


class Rewards:
    """Gives each completion the weighted sum of its rewards."""

    def __init__(
        self,
        given: Any,
        columns: Collection[str],
        device: torch.device,
        trust_remote_code: bool,
        date: str | None = None,
        image_text: str | None = None,
    ) -> None:
        """`given` is a function, or what `ppo.reward` takes. `columns` are those of the data.

        In a run with images, `image_text` is what stands for one in a prompt's text.
        """
        columns = list(dict.fromkeys([*columns, IMAGES])) if image_text else columns

        def open_reward(source: RewardSource) -> Callable[[Completions], Scores]:
            if is_code_reference(source.name):
                return _RewardFunction(load_object("reward", source.name, "function"), source.name, columns)
            classifier = RewardClassifier(source.name, source.label, device, trust_remote_code, date, image_text)
            return partial(_classifier_scores, classifier)

        if callable(given):
            name = getattr(given, "__name__", type(given).__name__)
            self._rewards = [_WeightedReward(name, 1.0, _RewardFunction(given, name, columns))]
        else:
            self._rewards = [
                _WeightedReward(source.name, source.weight, open_reward(source)) for source in reward_sources(given)
            ]

    def __call__(self, completions: Completions) -> list[float]:
        totals = []
        for index, scores in enumerate(zip(*(reward.scores(completions) for reward in self._rewards), strict=True)):
            given = [(reward, score) for reward, score in zip(self._rewards, scores, strict=True) if score is not None]
            if not given:
                raise completions.failure(index, "Every reward is None for a completion. Let one give it a number.")
            for reward, score in given:
                if not isfinite(score):
                    raise completions.failure(index, f"The reward {reward.name} is {score}. It must be finite.")
            totals.append(sum(reward.weight * score for reward, score in given))
        return totals


def _classifier_scores(classifier: RewardClassifier, completions: Completions) -> Scores:
    """The ranks split the texts in fixed chunks, so a score's rounding doesn't depend on the number of ranks."""
    texts = [classifier.text_of(row, text) for row, text in zip(completions.rows, completions.texts, strict=True)]
    starts = range(0, len(texts), _TEXTS_AT_ONCE)
    own_starts = starts[dist.get_rank() :: dist.get_world_size()]
    by_rank = all_gather_call(
        "reward", lambda: {start: classifier(texts[start : start + _TEXTS_AT_ONCE]) for start in own_starts}
    )
    chunks = {start: scores for found in by_rank for start, scores in found.items()}
    return [score for start in starts for score in chunks[start]]


class _RewardFunction:
    """A user's function. It runs on rank 0 with the whole batch, so it may keep state, be random or call a service."""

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
        return run_on_rank0("reward", lambda: self._score_or_find_culprit(completions))

    def _score_or_find_culprit(self, completions: Completions) -> Scores:
        """If the function fails, each completion is tried alone, to name the prompt at fault."""
        try:
            return self._score_with_timeout(completions)
        except Refusal as batch_error:
            for index in range(len(completions.rows)):
                try:
                    self._score_with_timeout(completions.only(index))
                except Refusal as error:
                    raise completions.failure(index, str(error)) from None
            raise completions.failure(
                0, f"{batch_error}\nNo row fails when it is tried alone, so this is only the batch's first."
            ) from None

    def _score_with_timeout(self, completions: Completions) -> Scores:
        return call_with_timeout(f"The reward {self._reference}", partial(self._scores, completions))

    def _scores(self, completions: Completions) -> Scores:
        rows = completions.rows
        columns, chats = zip(*map(with_pictures, rows), strict=True)
        given = {key: [own[key] for own in columns] for key in columns[0]}
        given["prompts"] = [messages or row.text for row, messages in zip(rows, chats, strict=True)]
        given["completions"] = [
            [make_message("assistant", text)] if row.messages else text
            for row, text in zip(rows, completions.texts, strict=True)
        ]
        given |= {"completion_ids": [[*ids] for ids in completions.ids]}
        with attribute_errors("reward", self._reference, always=True):
            returned = self._call(**{key: given.get(key, [None] * len(rows)) for key in self._takes})
        try:
            scores = [None if score is None else _as_number(score) for score in _as_list(returned)]
        except (TypeError, ValueError):
            scores = None
        if scores is None or len(scores) != len(rows):
            found = f"{str(returned)[:80]!r}" if scores is None else f"{len(scores)} rewards"
            raise Refusal(
                f"The reward {self._reference} returned {found} for {len(rows)} completion(s). "
                "Return a list with one number for each."
            )
        return scores

    def _call(self, **arguments: Any) -> Any:
        try:
            returned = self._function(**arguments)
            return asyncio.run(returned) if inspect.iscoroutine(returned) else returned
        except SystemExit as end:
            raise RuntimeError(f"it called sys.exit({end.code!r})") from end


def _as_list(returned: Any) -> list[Any]:
    if isinstance(returned, Mapping | Set):
        raise TypeError
    return list(returned)


def _as_number(score: Any) -> float:
    if isinstance(score, str | Iterable) and not hasattr(score, "item"):
        raise TypeError
    return float(score)
