"""Callbacks that run in the process that has launched the ranks, where the user can see their effects."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar
from weakref import WeakValueDictionary

A = TypeVar("A")
R = TypeVar("R")

_callbacks: WeakValueDictionary[int, "LauncherCallback[Any, Any]"] = WeakValueDictionary()


class LauncherCallback(Generic[A, R]):
    """Wraps a function, which is never pickled. A rank sends its argument to the launcher, and waits for the result."""

    pipe: ClassVar[Connection]
    """A launched rank's connection to its parent."""

    def __init__(self, function: Callable[[A], R]) -> None:
        self._function: Callable[[A], R] | None = function
        self._key = id(self)
        _callbacks[self._key] = self

    def __getstate__(self) -> dict[str, Any]:
        return {"_function": None, "_key": self._key}

    def __call__(self, argument: A) -> R:
        if self._function is not None:
            return self._function(argument)
        self.pipe.send_bytes(pickle.dumps((None, CallbackRequest(self._key, argument))))
        result: R = self.pipe.recv()
        return result


class CallbackRequest(NamedTuple):
    """A rank's call of a `LauncherCallback`."""

    key: int
    argument: Any

    def answer(self, pipe: Connection) -> None:
        result = _callbacks[self.key](self.argument)
        with suppress(ConnectionError):  # the rank has died meanwhile, which the next read tells
            pipe.send(result)
