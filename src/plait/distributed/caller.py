"""Functions that stay in the process that has launched the ranks, where their effects can be seen."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar
from weakref import WeakValueDictionary

A = TypeVar("A")
R = TypeVar("R")

_at_home: WeakValueDictionary[int, "LauncherCallback[Any, Any]"] = WeakValueDictionary()


class LauncherCallback(Generic[A, R]):
    """The function itself is never pickled. A launched rank sends its argument home, and waits for the result."""

    line: ClassVar[Connection]
    """In a launched rank, to its parent."""

    def __init__(self, function: Callable[[A], R]) -> None:
        self._function: Callable[[A], R] | None = function
        self._key = id(self)
        _at_home[self._key] = self

    def __getstate__(self) -> dict[str, Any]:
        return {"_function": None, "_key": self._key}

    def __call__(self, argument: A) -> R:
        if self._function is not None:
            return self._function(argument)
        self.line.send_bytes(pickle.dumps((None, CallbackRequest(self._key, argument))))
        result: R = self.line.recv()
        return result


class CallbackRequest(NamedTuple):
    key: int
    argument: Any

    def answer(self, line: Connection) -> None:
        result = _at_home[self.key](self.argument)
        with suppress(ConnectionError):  # the rank has died meanwhile, which the next read tells
            line.send(result)
