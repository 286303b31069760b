"""Opens users' tools and environments, with TRL's conventions, and runs the calls that a model makes."""

import asyncio
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field, ValidationError
from transformers.utils import get_json_schema

from plait.config.recipe import CodeReference, ToolsSection
from plait.config.user_code import attribute_errors, load_objects
from plait.config.values import as_list, parse_duration
from plait.data.chats.calls import CallFormat
from plait.data.chats.messages import is_image_part, is_parts
from plait.data.chats.plain_tools import add_plain_tools
from plait.data.chats.template import follows_processor
from plait.data.dataset import Prompt
from plait.data.records import Chat, with_tools
from plait.data.tokenization import RecordTokenizer
from plait.distributed import job
from plait.errors import PlaitError, Refusal, first_line, list_some
from plait.training.rl import event_loop
from plait.training.rl.pictures import IMAGES, as_text, with_pictures
from plait.training.rl.timeout import call_with_timeout

_NO_TOOLS = ("reset", "get_reward")
_HANG_SHARE = 0.5
"""The most of `train.hang_timeout` that one call gets, so that it times out before the run does."""


class ToolSettings(ToolsSection):
    """An objective may also give the functions and the class themselves."""

    tools: Annotated[list[Callable[..., Any] | CodeReference], BeforeValidator(as_list)] = Field([])  # type: ignore[assignment]
    environment: Callable[[], Any] | CodeReference | None = None  # type: ignore[assignment]

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "ToolSettings":
        try:
            return cls(**keywords)
        except ValidationError as error:
            problem = error.errors()[0]
            raise Refusal(f"setup.rollouts refuses {problem['loc'][0]}: {problem['msg']}.") from None


class Call(NamedTuple):
    name: str
    arguments: Any


class ToolResult(NamedTuple):
    content: str
    has_failed: bool = False


class Toolbox:
    """A run's tools. Only rank 0 runs them, so episodes know their environment by its number."""

    def __init__(self, settings: ToolSettings) -> None:
        self.settings, self.has_environment = settings, settings.environment is not None
        self._reference = settings.environment if isinstance(settings.environment, str) else None
        references = [*settings.tools, *filter(None, [settings.environment])]
        loaded = load_objects("tools", references, "function or class")
        self._make_environment = loaded.pop() if settings.environment else None
        self._environments: dict[int, Any] = {}
        self._idle: list[Any] = []
        self._stuck: set[int] = set()
        self._count = 0
        for reference, tool in zip(settings.tools, loaded, strict=True):
            if not inspect.isroutine(tool):
                raise Refusal(
                    f"The tool {reference} is no function. For a class, set `environment` in place of `tools`."
                )
        self._functions = {tool.__name__: tool for tool in loaded}
        methods = self._open_environment() if settings.environment else {}
        self.schemas = [_schema(tool) for tool in (*loaded, *methods.values())]
        """The JSON schemas of all tools, for the chat template."""
        self._methods, self._names = list(methods), [tool.__name__ for tool in loaded] + list(methods)
        if twice := [name for name in self._names if self._names.count(name) > 1]:
            raise Refusal(f"Two tools are called {twice[0]}, so the model couldn't tell them apart. Rename one.")

    def _open_environment(self) -> dict[str, Callable[..., Any]]:
        """Returns the methods that are tools. They are looked up on the class, so that no property runs."""
        self._idle = [first := self._new_environment()]
        self._class = type(first)
        names = [name for name, _ in inspect.getmembers(self._class, inspect.isfunction) if not name.startswith("_")]
        if "reset" not in names:
            raise Refusal(f"The environment {self.settings.environment} has no reset(self, **row). Add that method.")
        self._reset_signature = inspect.signature(first.reset)
        return {name: getattr(first, name) for name in names if name not in _NO_TOOLS}

    def _new_environment(self) -> Any:
        assert self._make_environment
        with attribute_errors("environment", self._reference, always=True):
            return self._make_environment()

    @property
    def reward(self) -> Callable[..., Any] | None:
        """The environment's `get_reward` as a reward function, which is named after its class."""
        if not (self._make_environment and hasattr(self._class, "get_reward")):
            return None

        async def score(environments: list[Any]) -> list[Any]:
            return await self._each([partial(event_loop.call, own.get_reward) for own in environments])

        score.__name__ = self._class.__name__
        return score

    def check_reset(self, columns: Collection[str], has_images: bool) -> None:
        """Refuses an environment whose `reset` needs a column that the data lacks."""
        offered = dict.fromkeys(["prompt", *columns, *[IMAGES] * has_images])
        try:
            self._reset_signature.bind(**taken_by(self._reset_signature, offered))
        except TypeError as error:
            raise Refusal(
                f"The reset of the environment {self._class.__name__} can't be called: {error}. It can take "
                f"{list_some(list(offered), 20)}."
            ) from None

    def reset(self, rows: Sequence[Prompt]) -> list[tuple[int, str]]:
        """Gives each row an environment of its own. Returns its number, and the text that it adds to the prompt."""
        numbers = range(self._count, self._count + len(rows))
        self._count += len(rows)

        async def reset(number: int, row: Prompt) -> str:
            columns, messages = with_pictures(
                replace(row, columns=deepcopy(row.columns), messages=deepcopy(row.messages))
            )
            function = self._environments[number].reset
            given = {name: own for name, own in columns.items() if row.images or name in row.columns}
            given["prompt"] = messages
            with attribute_errors(f"The environment's reset, for {row.place}", self._reference, always=True):
                observation = await event_loop.call(partial(function, **taken_by(inspect.signature(function), given)))
                return "" if observation is None else _result_text(observation, "reset")

        def run() -> Any:
            self._environments |= {own: self._idle.pop() if self._idle else self._new_environment() for own in numbers}
            resets = [partial(reset, *own) for own in zip(numbers, rows, strict=True)]
            return event_loop.run_in_background(self._each(resets))

        return list(zip(numbers, call_with_timeout("The environment's reset", run), strict=True))

    def environment(self, number: int) -> Any:
        """It is `None` on the other ranks."""
        return self._environments.get(number)

    def release(self, numbers: Sequence[int]) -> None:
        """Later episodes may have these environments, but for one that a call that has timed out may still change."""
        for number in numbers:
            if (environment := self._environments.pop(number, None)) is not None and number not in self._stuck:
                self._idle.append(environment)
            self._stuck.discard(number)

    def run(self, replies: Sequence[tuple[int | None, list[Call]]]) -> list[list[ToolResult]]:
        """Runs the calls of many replies at once. Each comes with its environment, whose calls keep their order."""

        async def run_all() -> list[list[ToolResult]]:
            slots = asyncio.Semaphore(self.settings.tool_concurrency)

            async def run_one(number: int | None, call: Call, turn: asyncio.Lock) -> ToolResult:
                async with turn if call.name in self._methods else asyncio.Lock(), slots:
                    return await self._call(number, call)

            turns = [(number, calls, asyncio.Lock()) for number, calls in replies]
            tasks = (asyncio.gather(*(run_one(number, own, turn) for own in calls)) for number, calls, turn in turns)
            return await asyncio.gather(*tasks)

        return call_with_timeout("A turn's calls of tools", lambda: event_loop.run_in_background(run_all()))

    async def _call(self, number: int | None, call: Call) -> ToolResult:
        if call.name not in self._names:
            return _failure(f"Tool {call.name} not found. There are: {list_some(self._names, 20)}.")
        if not isinstance(call.arguments, dict):
            return _failure("The arguments must be a JSON object.")
        tool = self._functions.get(call.name) or getattr(self._environments[number or 0], call.name)
        seconds = min(parse_duration(self.settings.tool_timeout), _HANG_SHARE * job.hang_timeout())
        task = asyncio.ensure_future(event_loop.call(partial(tool, **call.arguments)))
        await asyncio.wait([task], timeout=seconds)  # unlike `wait_for`, this doesn't wait for it to give way
        if task.cancel():
            self._stuck |= {number} if number is not None and call.name in self._methods else set()
            return _failure(f"Tool {call.name} timed out after {seconds:g} seconds.")
        if error := asyncio.CancelledError() if task.cancelled() else task.exception():
            return _failure(str(error) or type(error).__name__)
        return ToolResult(_result_text(task.result(), call.name))

    async def _each(self, works: Sequence[Callable[[], Any]]) -> list[Any]:
        slots = asyncio.Semaphore(self.settings.tool_concurrency)

        async def run(work: Callable[[], Any]) -> Any:
            async with slots:
                return await work()

        results = await asyncio.gather(*map(run, works), return_exceptions=True)
        for error in (own for own in results if isinstance(own, BaseException)):
            raise error  # the first in the batch's order, rather than in time
        return results


class ToolUse:
    """Joins a run's tools with the way in which its model is told of them and calls them."""

    def __init__(self, toolbox: Toolbox, encoder: RecordTokenizer) -> None:
        """If the chat template of the encoder's tokenizer knows no tools, this changes it."""
        if encoder.tokenizer is None:
            raise Refusal("Tools are called in text, but the model has no tokenizer files. Set tokenizer.name.")
        self.toolbox, self._encoder = toolbox, encoder
        self.is_plain = bool(toolbox.schemas) and add_plain_tools(encoder.tokenizer)
        """Whether the template has been changed."""
        self.format = CallFormat(encoder.tokenizer, encoder.date, toolbox.schemas) if toolbox.schemas else None

    def prompt_for(self, row: Prompt, observation: str) -> tuple[Prompt, list[int]]:
        """Returns the row and its tokens, with the tools, and with the observation after its last message."""
        messages = row.messages and [*row.messages[:-1], _extended(row.messages[-1], observation)]
        keeps_parts = follows_processor(self._encoder.tokenizer)
        chat = messages and Chat(
            [as_text(message, keeps_parts) for message in messages],
            None,
            row.options,
            frozenset(row.ignored),
            row.images,
        )
        (encoded,) = self._encoder([(row.place, with_tools(chat or None, self.toolbox.schemas, row.place))])
        return replace(row, text=encoded.text, messages=messages), encoded.row[0].tolist()


def _extended(message: dict[str, Any], text: str) -> dict[str, Any]:
    if not text:
        return message
    content = message.get("content") or ""
    parts = [{"type": "text", "text": text}]
    return message | {"content": content + text if isinstance(content, str) else content + parts}


def _schema(tool: Callable[..., Any]) -> dict[str, Any]:
    try:
        if inspect.isgeneratorfunction(tool) or inspect.isasyncgenfunction(tool):
            raise TypeError("it yields, rather than returns, its result")
        for each in inspect.signature(tool).parameters.values():
            if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
                raise TypeError(f"its argument {each.name} can't be given by name")
        return dict(get_json_schema(tool))
    except Exception as error:
        raise Refusal(
            f"The tool {tool.__name__} can't be described to the model: {first_line(error)}\nGive it type hints, and a "
            "docstring with an `Args:` section in Google's style. An environment's other methods begin with `_`."
        ) from None


def taken_by(signature: inspect.Signature, given: Mapping[str, Any]) -> dict[str, Any]:
    """A user's function gets the keywords that it names, or all if it has `**others`."""
    parameters = signature.parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in given.items() if takes_all or name in parameters}


def _failure(message: str) -> ToolResult:
    return ToolResult(str({"error": message}), has_failed=True)


def _result_text(returned: Any, name: str) -> str:
    if is_parts(returned) and returned:
        if any(is_image_part(part) and "image" in part for part in returned):
            raise PlaitError(f"{name} has returned an image, but only a row of the data can bring one. Return text.")
        if all(part["type"] == "text" and "text" in part for part in returned):
            return "".join(str(part["text"]) for part in returned)
    return str(returned)
