"""Finds out whether a transform has kept anything from its rows, and gives it random numbers that repeat."""

import gc
import hashlib
import io
import pickle
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from plait import seeds
from plait.data.file_watcher import library_prefixes

_LARGEST_STATE = 2**22
"""The state is compared after every group of rows, which must take less time than the group."""
_CachedFunction = type(cache(int))


def state_digest(*roots: object) -> bytes | None:
    """Return a digest of all that the user's code can reach from `roots`, or `None` if that is opaque or too large."""
    digest = _BoundedDigest()
    try:
        _StatePickler(digest).dump(roots)
    except Exception:  # objects refuse to be pickled with all kinds of errors
        return None
    return digest.hash.digest()


def is_users(namespace: Mapping[str, Any]) -> bool:
    """Tell whether these are the globals of a module that is no part of a library."""
    file = namespace.get("__file__")
    return isinstance(file, str) and not file.startswith((*library_prefixes(), f"{Path(__file__).parents[1]}/"))


class _BoundedDigest:
    def __init__(self) -> None:
        self.hash, self._size = hashlib.sha256(), 0

    def write(self, content: Any) -> None:
        self._size += memoryview(content).nbytes
        if self._size > _LARGEST_STATE:
            raise OverflowError
        self.hash.update(content)


class _StatePickler(cloudpickle.Pickler):
    """Goes into the user's functions, classes and modules, which pickle would only name. Nothing loads the result."""

    def __init__(self, file: _BoundedDigest) -> None:
        super().__init__(file)
        self._namespaces: dict[int, dict[str, Any]] = {}

    def reducer_override(self, own: Any) -> Any:
        content: Any
        if isinstance(own, ModuleType):
            content = self._variables(vars(own))
        elif isinstance(own, type) and own is not int:
            members = {name: value for name, value in vars(own).items() if name != "__slotnames__"}  # pickle's own
            content = (own.__bases__, members) if _is_of_user(own) else None
        elif isinstance(own, FunctionType):
            content = self._held_by(own)
        elif isinstance(own, _CachedFunction):
            content = gc.get_referents(own) if _is_of_user(own) else None
        elif isinstance(own, PreTrainedTokenizerBase) or _only_appends(own):
            content = None
        elif isinstance(own, io.IOBase):
            raise pickle.PicklingError
        else:
            return NotImplemented
        return int, (id(own),), content

    def _variables(self, namespace: dict[str, Any]) -> dict[str, Any] | None:
        if id(namespace) not in self._namespaces and is_users(namespace):
            self._namespaces[id(namespace)] = {
                name: value for name, value in namespace.items() if not (name[:2] == name[-2:] == "__")
            }
        return self._namespaces.get(id(namespace))

    def _held_by(self, function: FunctionType) -> list[Any] | None:
        """A library's function can hold the user's objects only in its closure, as a decorator's does."""
        cells = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is empty
                cells.append(cell.cell_contents)
        if not is_users(function.__globals__):
            return cells or None
        variables = self._variables(function.__globals__)
        return [cells, function.__defaults__, function.__kwdefaults__, vars(function), variables]


def _is_of_user(own: Any) -> bool:
    return is_users(getattr(sys.modules.get(own.__module__), "__dict__", {}))


def _only_appends(own: object) -> bool:
    return (
        own is sys.stdout
        or own is sys.stderr
        or (isinstance(own, io.IOBase) and getattr(own, "mode", "") in ("a", "ab"))
    )


class _Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]
    seed: Callable[[int], Any]


_GENERATORS = (
    _Generator(random.getstate, random.setstate, random.seed),
    _Generator(np.random.get_state, np.random.set_state, np.random.seed),
    _Generator(
        lambda: torch.get_rng_state().numpy(),
        lambda state: torch.set_rng_state(torch.from_numpy(state)),
        torch.default_generator.manual_seed,
    ),
)


class GlobalRandomness:
    """The global generators of Python, NumPy and torch, as a transform sees them. The caller's are left as they were.

    Each is seeded for each row, unless the transform's file has used it while it was loaded, as to seed it.
    """

    def __init__(self) -> None:
        self.own_states: dict[int, Any] = {}
        """The states of those that the file has used. They run on from row to row."""

    @contextmanager
    def loading(self) -> Iterator[None]:
        with self.running():
            self.seed(-1)
            before = [pickle.dumps(each.get_state()) for each in _GENERATORS]
            yield
            after = enumerate(each.get_state() for each in _GENERATORS)
            self.own_states = {index: state for index, state in after if pickle.dumps(state) != before[index]}

    @contextmanager
    def running(self) -> Iterator[None]:
        callers = [each.get_state() for each in _GENERATORS]
        for index, state in self.own_states.items():
            _GENERATORS[index].set_state(state)
        try:
            yield
        finally:
            self.own_states = {index: _GENERATORS[index].get_state() for index in self.own_states}
            for each, state in zip(_GENERATORS, callers, strict=True):
                each.set_state(state)

    def seed(self, row: int) -> None:
        for index, each in enumerate(_GENERATORS):
            if index not in self.own_states:
                each.seed(seeds.derive("transform", index, row) % 2**32)
