"""What users' callbacks are made of. All of it is public; docs/watching.md describes it."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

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
    """Override any of these, and pass an instance to `plait.train(recipe, callbacks=[...])`.

    They run in the process that has called `plait.train`; if every rank has, as under torchrun, on rank 0 alone.
    The ranks wait for them. If one raises, the run saves and ends, and `plait.train` raises that exception.
    """

    def on_start(self, run: RunState) -> None:
        """Before the first step, also of a run that is resumed."""

    def on_step(self, run: RunState, metrics: dict[str, Any]) -> None:
        """After each step, with its line of `metrics.jsonl`."""

    def on_evaluate(self, run: RunState, metrics: dict[str, Any]) -> None:
        """After `on_step` of a step that has evaluated, with its `eval_*` metrics."""

    def on_save(self, run: RunState, checkpoint: Path) -> None:
        """Once a checkpoint is whole. It is written beside training, so `run.step` may have moved on."""

    def on_end(self, run: RunState, status: str) -> None:
        """Last, in every run that got to `on_start`. `status` is `finished`, `stopped` or `failed`."""


class Observer:
    """Watches in silence. The command has one that prints."""

    has_a_say = False
    """Whether the ranks ask `wants_stop` between steps."""

    def enter_process(self) -> None:
        """Called first in every process."""

    def started(self, folder: Path, done: int, steps: int) -> None:
        """Before the steps, on rank 0."""

    @contextmanager
    def training(self, done: int, steps: int) -> Iterator[None]:
        """Around the steps, on rank 0."""
        yield

    def stepped(self, metrics: Mapping[str, Any]) -> None:
        """After each step, on rank 0."""

    def saved(self, checkpoint: Path) -> None:
        """Once a checkpoint is whole, on rank 0. The other ranks wouldn't learn of an error."""

    def wants_stop(self) -> bool:
        """On rank 0. If it raises a `PlaitError`, all ranks save, and then raise that."""
        return False


Callbacks = Sequence[Callback | Callable[[dict[str, Any]], object]]

_HOOKS = {name: list(inspect.signature(hook).parameters)[1:] for name, hook in vars(Callback).items() if "on_" in name}


@contextmanager
def attending(callbacks: Callbacks | None) -> Iterator[Observer]:
    """Around a whole run, since `on_end` is due even if its ranks were killed."""
    if not isinstance(callbacks, list | tuple | None):
        raise Refusal(f"callbacks is a {type(callbacks).__name__}. It takes a list: callbacks=[...].")
    audience = _Audience([_checked(callback) for callback in callbacks or ()])
    try:
        yield _Messenger(LauncherCallback(audience.hear)) if callbacks else Observer()
    except BaseException as error:
        audience.end("stopped" if isinstance(error, KeyboardInterrupt) else "failed")
        # The ranks know a callback's error only by its message.
        if not (isinstance(error, PlaitError) and str(error) == audience.complaint):
            raise
    else:
        audience.end(None)
    if audience.error is not None:
        raise audience.error from audience.error.__cause__ or audience.error.__context__  # and not from the ranks' copy


class _Event(NamedTuple):
    hook: str
    run: RunState
    details: tuple[Any, ...]


class _Answer(NamedTuple):
    wants_stop: bool = False
    complaint: str | None = None


class _Messenger(Observer):
    """On rank 0. It keeps an error until all ranks ask for it."""

    has_a_say = True

    def __init__(self, tell: Callable[[_Event], _Answer]) -> None:
        self._tell, self._answer = tell, _Answer()

    def started(self, folder: Path, done: int, steps: int) -> None:
        self._run = RunState(folder=folder, step=done, total_steps=steps)
        self._announce("on_start")

    def stepped(self, metrics: Mapping[str, Any]) -> None:
        self._run.step = metrics["step"]
        self._announce("on_step", dict(metrics))
        if scores := {name: value for name, value in metrics.items() if name.startswith("eval_")}:
            self._announce("on_evaluate", scores)

    def saved(self, checkpoint: Path) -> None:
        self._announce("on_save", checkpoint)

    def wants_stop(self) -> bool:
        if self._answer.complaint:
            raise PlaitError(self._answer.complaint)
        return self._answer.wants_stop

    def _announce(self, hook: str, *details: Any) -> None:
        if not self._answer.complaint:
            self._answer = self._tell(_Event(hook, self._run, details))


class _Audience:
    def __init__(self, callbacks: list[Callback]) -> None:
        self._callbacks = callbacks
        self._run: RunState | None = None
        self.error: BaseException | None = None
        self.complaint: str | None = None

    def hear(self, event: _Event) -> _Answer:
        """Callbacks always get the same `RunState`, so one that they keep stays true, and can still stop the run."""
        self._run = run = self._run or copy(event.run)
        run.step = event.run.step
        for callback in self._callbacks:
            try:
                getattr(callback, event.hook)(run, *map(copy, event.details))
            except (Exception, SystemExit) as error:  # sys.exit would end the ranks before they have saved
                self._note(error, f"{_name_of(callback, event.hook)} failed at step {run.step}")
        return _Answer(run._is_asked_to_stop, self.complaint)

    def end(self, status: str | None) -> None:
        if run := self._run:
            self.hear(_Event("on_end", run, (status or RunFolder(run.folder).read_status().get("status"),)))

    def _note(self, error: BaseException, what: str) -> None:
        if self.error is None:
            self.error, self.complaint = error, f"The callback {what}: {type(error).__name__}: {first_line(error)}"
            error.add_note(f"The callback {what}. Mend it, and train with the same output.dir to go on.")
        elif error is not self.error:
            self.error.add_note(f"Then {what} too: {type(error).__name__}: {first_line(error)}")


class _Function(Callback):
    def __init__(self, function: Callable[[dict[str, Any]], object]) -> None:
        self.function = function

    def on_step(self, run: RunState, metrics: dict[str, Any]) -> None:
        self.function(metrics)


def _name_of(callback: Callback, hook: str) -> str:
    if isinstance(callback, _Function):
        return getattr(callback.function, "__name__", type(callback.function).__name__)
    return f"{type(callback).__name__}.{hook}"


def _checked(callback: Any) -> Callback:
    """A mistake should show now, not as the run ends."""
    if isinstance(callback, type):
        raise Refusal(f"callbacks holds the class {callback.__name__}. Pass an instance: {callback.__name__}().")
    if isinstance(callback, Callback):
        for hook in (name for name in dir(callback) if name.startswith("on_")):
            if hook in _HOOKS:
                _check_call(getattr(callback, hook), _name_of(callback, hook), _HOOKS[hook])
            elif callable(getattr(type(callback), hook, None)):
                raise Refusal(f"{_name_of(callback, hook)} would never be called. The hooks are {', '.join(_HOOKS)}.")
        return callback
    if not callable(callback):
        raise Refusal(
            f"callbacks holds a {type(callback).__name__}. Derive it from plait.Callback, "
            "or pass a function of a step's metrics."
        )
    wrapped = _Function(callback)
    _check_call(callback, _name_of(wrapped, "on_step"), ["metrics"])
    return wrapped


def _check_call(function: Callable[..., object], name: str, arguments: list[str]) -> None:
    if inspect.iscoroutinefunction(function):
        raise Refusal(f"The callback {name} is async, and nothing would await it. Make it a plain function.")
    try:
        inspect.signature(function).bind(*arguments)
    except ValueError:  # some built-in functions have no signature
        pass
    except TypeError:
        raise Refusal(f"The callback {name} is called with ({', '.join(arguments)}). Make it take just that.") from None
