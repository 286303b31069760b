"""Callbacks: the public `Callback` and `RunState`, which docs/watching.md describes, and the code that calls them.

The trainer has one `CallbackHandler` on rank 0, with the loggers and the progress bar. A user's callbacks stay in the
process that called `plait.train`, in a handler of their own, and one more callback on rank 0 forwards each hook to it.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from plait.config.user_code import attribute_errors, load_objects
from plait.distributed.caller import LauncherCallback
from plait.errors import PlaitError, Refusal, first_line
from plait.training.run.folder import RunFolder


@dataclass(kw_only=True)
class RunState:
    """Where a run stands. Callbacks get it from plait, and only read it.

    Attributes:
        folder: the run's folder.
        step: how many steps are done, those before a resume included.
        total_steps: how many the run is to have.
    """

    folder: Path
    step: int
    total_steps: int
    _is_asked_to_stop: bool = field(default=False, init=False, repr=False)

    def stop(self) -> None:
        """Take no further step. All ranks save a checkpoint and write `model/`, and `plait.train` returns."""
        self._is_asked_to_stop = True


class Callback:
    """Override any of these, and pass an instance to `plait.train(callbacks=[...])` or name it in `train.callbacks`.

    They run in the process that has called `plait.train`; if every rank has, as under torchrun, on rank 0 alone.
    The ranks wait for them. If one raises, the run saves and ends, and `plait.train` raises that exception.
    """

    def on_start(self, run: RunState) -> None:
        """Called before the first step, also when a run is resumed."""

    def on_baseline(self, run: RunState, metrics: dict[str, Any]) -> None:
        """Called with the `eval_*` metrics of the model before its first step, so not when a run is resumed."""

    def on_step(self, run: RunState, metrics: dict[str, Any]) -> None:
        """Called after each step, with its line of `metrics.jsonl`."""

    def on_evaluate(self, run: RunState, metrics: dict[str, Any]) -> None:
        """Called after `on_step` of a step that was evaluated, with its `eval_*` metrics."""

    def on_save(self, run: RunState, checkpoint: Path) -> None:
        """Called once a checkpoint is complete. It is written in the background, so `run.step` may have moved on."""

    def on_end(self, run: RunState, status: str) -> None:
        """Called last, in every run that got to `on_start`. `status` is `finished`, `stopped` or `failed`."""


_KEY = "train.callbacks"

UserCallbacks = Sequence[Callback | Callable[[dict[str, Any]], object]]
_Event = tuple[str, RunState, tuple[Any, ...]]
_HOOKS = {name: list(inspect.signature(hook).parameters)[1:] for name, hook in vars(Callback).items() if "on_" in name}


class CallbackHandler:
    """Calls hooks on a list of callbacks. It holds back their first error, so that all ranks can raise it together."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks = callbacks
        self.run: RunState | None = None
        """Every hook gets this one object, so a callback may keep it. No hook is called before `start` has set it."""
        self.error: BaseException | None = None
        self.error_message: str | None = None

    def start(self, run: RunState) -> None:
        self.run = run
        self._call("on_start")

    def baseline(self, scores: dict[str, float]) -> None:
        self._call("on_baseline", scores)

    def step(self, metrics: dict[str, Any]) -> None:
        if self.run:
            self.run.step = metrics["step"]
        self._call("on_step", metrics)
        if scores := {name: value for name, value in metrics.items() if name.startswith("eval_")}:
            self._call("on_evaluate", scores)

    def save(self, checkpoint: Path) -> None:
        self._call("on_save", checkpoint)

    def end(self, status: str) -> None:
        self._call("on_end", status)

    def should_stop(self) -> bool:
        """Returns whether a callback has called `run.stop()`, or raises a `PlaitError` if one has failed."""
        if self.error_message:
            raise PlaitError(self.error_message)
        return self.run is not None and self.run._is_asked_to_stop

    def receive(self, event: _Event) -> tuple[bool, str | None]:
        """Calls a hook that rank 0 has forwarded. Returns whether to stop, and the message of an error."""
        hook, run, arguments = event
        self.run = self.run or copy(run)
        self.run.step = run.step
        self._call(hook, *arguments)
        return self.run._is_asked_to_stop, self.error_message

    def _call(self, hook: str, *arguments: Any) -> None:
        if self.run is None:
            return
        for callback in self._callbacks:
            try:
                getattr(callback, hook)(self.run, *map(copy, arguments))
            except _ForwardedError as error:
                self.error_message = self.error_message or str(error)
            except (Exception, SystemExit) as error:  # sys.exit would end the ranks before they have saved
                self._hold(error, f"{_name_of(callback, hook)} failed at step {self.run.step}")

    def _hold(self, error: BaseException, what: str) -> None:
        cause = f"{type(error).__name__}: {first_line(error)}"
        if self.error is None:
            self.error, self.error_message = error, f"The callback {what}: {cause}"
            error.add_note(f"The callback {what}. Mend it, and train with the same output.dir to go on.")
        elif error is not self.error:
            self.error.add_note(f"Then {what} too: {cause}")


@contextmanager
def user_callbacks(callbacks: UserCallbacks | None, references: Sequence[str] = ()) -> Iterator[list[Callback]]:
    """Keeps a user's callbacks in this process, and yields what the trainer needs to reach them.

    `references` are those of `train.callbacks`, which come first. This surrounds the whole run and calls `on_end`
    itself, since that is due even if the ranks were killed.
    """
    if not isinstance(callbacks, list | tuple | None):
        raise Refusal(f"callbacks is a {type(callbacks).__name__}. It takes a list: callbacks=[...].")
    handler = CallbackHandler([*_load_callbacks(references), *map(_as_callback, callbacks or ())])
    try:
        yield [_Forwarder(LauncherCallback(handler.receive))] if callbacks or references else []
    except BaseException as error:
        handler.end("stopped" if isinstance(error, KeyboardInterrupt) else "failed")
        # The ranks know a callback's error only by its message. The error itself is raised below.
        if not (isinstance(error, PlaitError) and str(error) == handler.error_message):
            raise
    else:
        if handler.run:
            handler.end(RunFolder(handler.run.folder).read_status().get("status", "finished"))
    if handler.error is not None:
        raise handler.error from handler.error.__cause__ or handler.error.__context__  # and not from the ranks' copy


class _ForwardedError(Exception):
    """A user's callback has failed in the process that called `plait.train`."""


class _Forwarder(Callback):
    """Stands on rank 0 for the user's callbacks. It forwards hooks until one of them has failed."""

    def __init__(self, send: Callable[[_Event], tuple[bool, str | None]]) -> None:
        self._send, self._has_failed = send, False

    def on_start(self, run: RunState) -> None:
        self._forward("on_start", run)

    def on_baseline(self, run: RunState, metrics: dict[str, Any]) -> None:
        self._forward("on_baseline", run, metrics)

    def on_step(self, run: RunState, metrics: dict[str, Any]) -> None:
        self._forward("on_step", run, metrics)

    def on_evaluate(self, run: RunState, metrics: dict[str, Any]) -> None:
        self._forward("on_evaluate", run, metrics)

    def on_save(self, run: RunState, checkpoint: Path) -> None:
        self._forward("on_save", run, checkpoint)

    def _forward(self, hook: str, run: RunState, *arguments: Any) -> None:
        if self._has_failed:
            return
        should_stop, error_message = self._send((hook, run, arguments))
        if should_stop:
            run.stop()
        if error_message:
            self._has_failed = True
            raise _ForwardedError(error_message)


class _FunctionCallback(Callback):
    def __init__(self, function: Callable[[dict[str, Any]], object]) -> None:
        self.function = function

    def on_step(self, run: RunState, metrics: dict[str, Any]) -> None:
        self.function(metrics)


def _name_of(callback: Callback, hook: str) -> str:
    if isinstance(callback, _FunctionCallback):
        return getattr(callback.function, "__name__", type(callback.function).__name__)
    return f"{type(callback).__name__}.{hook}"


def _load_callbacks(references: Sequence[str]) -> Iterator[Callback]:
    """A name in a file may be a class, which is built without arguments, an instance or a function."""
    found = load_objects(_KEY, references, "callback", lambda each: callable(each) or isinstance(each, Callback))
    for reference, callback in zip(references, found, strict=True):
        with attribute_errors(_KEY, reference, always=True):
            yield _as_callback(_instance_of(callback) if isinstance(callback, type) else callback)


def _instance_of(kind: type) -> Callback:
    if not issubclass(kind, Callback):
        raise Refusal(f"The class {kind.__name__} must derive from plait.Callback. Its hooks are {', '.join(_HOOKS)}.")
    try:
        inspect.signature(kind).bind()
    except TypeError:
        raise Refusal(
            f"The class {kind.__name__} takes arguments. Make an instance in the file, and name that."
        ) from None
    return kind()


def _as_callback(callback: Any) -> Callback:
    """Checks a user's callback now, since a mistake in `on_end` would otherwise show only as the run ends."""
    if isinstance(callback, type):
        raise Refusal(f"callbacks holds the class {callback.__name__}. Pass an instance: {callback.__name__}().")
    if isinstance(callback, Callback):
        for hook in (name for name in dir(callback) if name.startswith("on_")):
            if hook in _HOOKS:
                _check_signature(getattr(callback, hook), _name_of(callback, hook), _HOOKS[hook])
            elif callable(getattr(type(callback), hook, None)):
                raise Refusal(f"{_name_of(callback, hook)} would never be called. The hooks are {', '.join(_HOOKS)}.")
        return callback
    if not callable(callback):
        raise Refusal(
            f"callbacks holds a {type(callback).__name__}. Derive it from plait.Callback, "
            "or pass a function of a step's metrics."
        )
    wrapped = _FunctionCallback(callback)
    _check_signature(callback, _name_of(wrapped, "on_step"), ["metrics"])
    return wrapped


def _check_signature(function: Callable[..., object], name: str, arguments: list[str]) -> None:
    if inspect.iscoroutinefunction(function):
        raise Refusal(f"The callback {name} is async, and nothing would await it. Make it a plain function.")
    try:
        inspect.signature(function).bind(*arguments)
    except ValueError:  # some built-in functions have no signature
        pass
    except TypeError:
        raise Refusal(f"The callback {name} is called with ({', '.join(arguments)}). Make it take just that.") from None
