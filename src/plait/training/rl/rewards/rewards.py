"""Scores completions with classifiers and with users' functions. Every rank gets the same rewards."""

import inspect
from asyncio import Task, create_task, gather
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Set
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from math import isfinite
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from plait.config.recipe import RewardSource, reward_sources
from plait.config.user_code import attribute_errors, load_object
from plait.config.values import is_code_reference
from plait.data.chats.messages import Message, make_message
from plait.data.dataset import Prompt
from plait.distributed import job
from plait.distributed.sync import all_gather_call, run_on_rank0
from plait.errors import PlaitError, Refusal, list_some
from plait.training.metric_names import reward_names
from plait.training.rl import event_loop
from plait.training.rl.pictures import IMAGES, with_pictures
from plait.training.rl.rewards.built_in import open_built_in
from plait.training.rl.rewards.classifier import RewardClassifier, check_classifier
from plait.training.rl.timeout import call_with_timeout
from plait.training.rl.tools import Toolbox, taken_by

Scores = list[float | None]
"""A score is `None` for a completion that a function has no opinion on."""

Functions = Mapping[str, Callable[..., Any]]
"""Users' functions, by their `file.py:name`."""

_TEXTS_AT_ONCE = 16


@dataclass(frozen=True)
class Completions:
    rows: list[Prompt]
    texts: list[str]
    ids: list[list[int]]
    messages: list[list[Message]] = field(default_factory=list)
    """Each episode's replies and results, in a run with tools."""
    environments: list[Any] = field(default_factory=list)

    def only(self, index: int) -> "Completions":
        return Completions(*(own[index : index + 1] for own in vars(self).values()))

    @property
    def replies(self) -> list[str]:
        """With tools only the last reply counts, so that no result can pass for the model's answer."""
        return [str(own[-1]["content"]) for own in self.messages] or self.texts

    def failure(self, index: int, what: str) -> PlaitError:
        row = self.rows[index]
        return PlaitError(
            f"{what}\nThe prompt, from {row.place}: {row.text[:1000]!r}\nIts completion: {self.texts[index][:1000]!r}"
        )


class Totals(list[float]):
    """Each completion's weighted sum of its rewards."""

    def __init__(self, totals: Iterable[float], by_name: dict[str, Scores]) -> None:
        super().__init__(totals)
        self.by_name = by_name
        """Each reward's own scores, without its weight."""


class _WeightedReward(NamedTuple):
    source: str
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
        toolbox: Toolbox | None = None,
        functions: Functions | None = None,
    ) -> None:
        """`given` is a function, or what `ppo.reward` takes. `columns` are those of the data.

        In a run with images, `image_text` is what stands for one in a prompt's text. `functions` are those that
        `check_rewards` has loaded.
        """
        columns = _offered(columns, bool(image_text), toolbox)
        # A reward may use a client of the tools, which belongs to their loop.
        self._run_async = event_loop.run_in_background if toolbox else event_loop.run_here

        def open_reward(source: RewardSource) -> Callable[[Completions], Scores]:
            if source.is_built_in:
                return partial(_built_in_scores, source.name, open_built_in(source, columns))
            if is_code_reference(source.name):
                function = (functions or {}).get(source.name) or load_object("reward", source.name, "function")
                return _RewardFunction(function, source.name, columns, self._run_async)
            classifier = RewardClassifier(source.name, source.label, device, trust_remote_code, date, image_text)
            return partial(_classifier_scores, classifier)

        own = toolbox.reward if toolbox else None
        sources = [] if callable(given) or (own and not given) else reward_sources(given)
        rewards = [_WeightedReward(each.name, each.weight, open_reward(each)) for each in sources]
        for function in filter(callable, (given, own)):
            name = getattr(function, "__name__", type(function).__name__)
            rewards.append(_WeightedReward(name, 1.0, _RewardFunction(function, name, columns, self._run_async)))
        self._rewards = dict(zip(reward_names([each.source for each in rewards]), rewards, strict=True))

    def __call__(self, completions: Completions) -> Totals:
        by_name, totals = self._score(completions), []
        for index, scores in enumerate(zip(*by_name.values(), strict=True)):
            pairs = zip(self._rewards.values(), scores, strict=True)
            given = [(reward, score) for reward, score in pairs if score is not None]
            if not given:
                raise completions.failure(index, "Every reward is None for a completion. Let one give it a number.")
            for reward, score in given:
                if not isfinite(score):
                    raise completions.failure(index, f"The reward {reward.source} is {score}. It must be finite.")
            totals.append(sum(reward.weight * score for reward, score in given))
        return Totals(totals, by_name)

    def _score(self, completions: Completions) -> dict[str, Scores]:
        """The async functions run first, all at the same time. The other rewards take turns."""
        functions = {name: own.scores for name, own in self._rewards.items() if isinstance(own.scores, _RewardFunction)}
        awaited = {name: own for name, own in functions.items() if own.is_async}
        calls: dict[str, Task[Any]] = {}

        async def call_all() -> None:
            calls.update({name: create_task(own.call_async(completions)) for name, own in awaited.items()})
            await gather(*calls.values(), return_exceptions=True)

        if awaited:
            what = f"The reward {' or '.join(self._rewards[name].source for name in awaited)}"
            run_on_rank0("reward", lambda: call_with_timeout(what, lambda: self._run_async(call_all())))
        return {
            name: awaited[name](completions, calls.get(name)) if name in awaited else own.scores(completions)
            for name, own in self._rewards.items()
        }


def check_rewards(
    sources: Iterable[RewardSource],
    columns: Collection[str],
    has_images: bool,
    toolbox: Toolbox | None,
    trust_remote_code: bool,
) -> Functions:
    """Refuses what needs no device to be found, such as a missing column. Returns the functions that it has loaded."""
    columns, functions = _offered(columns, has_images, toolbox), {}
    for source in sources:
        if source.is_built_in:
            open_built_in(source, columns)
        elif is_code_reference(source.name):
            functions[source.name] = function = load_object("reward", source.name, "function")
            _arguments_taken(function, source.name, columns)
        elif job.local_rank() == 0:
            check_classifier(source.name, source.label, trust_remote_code, has_images)
    return functions


def _offered(columns: Collection[str], has_images: bool, toolbox: Toolbox | None) -> list[str]:
    has_environment = bool(toolbox and toolbox.has_environment)
    return list(dict.fromkeys([*columns, *[IMAGES] * has_images, *["environments"] * has_environment]))


def _built_in_scores(name: str, score: Callable[[Completions], Scores], completions: Completions) -> Scores:
    return run_on_rank0("reward", lambda: call_with_timeout(f"The reward {name}", partial(score, completions)))


def _classifier_scores(classifier: RewardClassifier, completions: Completions) -> Scores:
    """The ranks split the texts in fixed chunks, so a score's rounding doesn't depend on the number of ranks."""
    texts = [classifier.text_of(row, text) for row, text in zip(completions.rows, completions.replies, strict=True)]
    starts = range(0, len(texts), _TEXTS_AT_ONCE)
    own_starts = starts[dist.get_rank() :: dist.get_world_size()]
    by_rank = all_gather_call(
        "reward", lambda: {start: classifier(texts[start : start + _TEXTS_AT_ONCE]) for start in own_starts}
    )
    chunks = {start: scores for found in by_rank for start, scores in found.items()}
    return [score for start in starts for score in chunks[start]]


class _RewardFunction:
    """A user's function. It runs on rank 0 with the whole batch, so it may keep state, be random or call a service."""

    def __init__(
        self,
        function: Callable[..., Any],
        reference: str,
        columns: Collection[str],
        run_async: Callable[[Awaitable[Any]], Any],
    ) -> None:
        self._function, self._reference, self._run_async = function, reference, run_async
        self._takes = _arguments_taken(function, reference, columns)
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))

    async def call_async(self, completions: Completions) -> Any:
        return await event_loop.without_exit(self._function(**self._arguments(completions)))

    def __call__(self, completions: Completions, finished: Task[Any] | None = None) -> Scores:
        return run_on_rank0("reward", lambda: self._score_or_find_culprit(completions, finished))

    def _score_or_find_culprit(self, completions: Completions, finished: Task[Any] | None) -> Scores:
        """If the function fails, each completion is tried alone, to name the prompt at fault."""
        try:
            return self._score_with_timeout(completions, finished)
        except Refusal as batch_error:
            for index in range(len(completions.rows)):
                try:
                    self._score_with_timeout(completions.only(index))
                except Refusal as error:
                    raise completions.failure(index, str(error)) from None
            raise completions.failure(
                0, f"{batch_error}\nNo row fails when it is tried alone, so this is only the batch's first."
            ) from None

    def _score_with_timeout(self, completions: Completions, finished: Task[Any] | None = None) -> Scores:
        return call_with_timeout(f"The reward {self._reference}", partial(self._scores, completions, finished))

    def _arguments(self, completions: Completions) -> dict[str, Any]:
        """They are copies, since other rewards, the loss and `samples.jsonl` read the same rows."""
        rows = [
            replace(row, columns=deepcopy(row.columns), messages=deepcopy(row.messages)) for row in completions.rows
        ]
        columns, chats = zip(*map(with_pictures, rows), strict=True)
        given = {key: [own[key] for own in columns] for key in columns[0]}
        given["prompts"] = [messages or row.text for row, messages in zip(rows, chats, strict=True)]
        given["completions"] = deepcopy(completions.messages) or [
            [make_message("assistant", text)] if row.messages else text
            for row, text in zip(rows, completions.texts, strict=True)
        ]
        given |= {"completion_ids": [[*ids] for ids in completions.ids]}
        given |= {"environments": [*completions.environments]} if completions.environments else {}
        return {key: given.get(key, [None] * len(rows)) for key in self._takes}

    def _scores(self, completions: Completions, finished: Task[Any] | None) -> Scores:
        rows = completions.rows
        with attribute_errors("reward", self._reference, always=True):
            returned = finished.result() if finished else self._call(self._arguments(completions))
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

    def _call(self, arguments: dict[str, Any]) -> Any:
        try:
            returned = self._function(**arguments)
            return self._run_async(returned) if inspect.isawaitable(returned) else returned
        except SystemExit as end:
            raise RuntimeError(f"it called sys.exit({end.code!r})") from end


def _arguments_taken(function: Callable[..., Any], reference: str, columns: Collection[str]) -> list[str]:
    offered, signature = ["prompts", "completions", "completion_ids", *columns], inspect.signature(function)
    try:
        signature.bind(**(taken := taken_by(signature, dict.fromkeys(offered))))
    except TypeError as error:
        raise Refusal(
            f"The reward {reference} can't be called: {error}. It can take {list_some(offered, 20)}, each as a list."
        ) from None
    return list(taken)


def _as_list(returned: Any) -> list[Any]:
    if isinstance(returned, Mapping | Set):
        raise TypeError
    return list(returned)


def _as_number(score: Any) -> float:
    if isinstance(score, str | Iterable) and not hasattr(score, "item"):
        raise TypeError
    return float(score)
