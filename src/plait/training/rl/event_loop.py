"""Runs users' async code. Its event loops live as long as the process, so that their clients can be reused."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache
from typing import Any

from plait.training.rl.timeout import in_thread

_callers_loop = cache(asyncio.new_event_loop)


@cache
def _background_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="plait-event-loop", daemon=True).start()
    return loop


def run_in_background(awaitable: Awaitable[Any]) -> Any:
    """Waits for it on a loop that also runs while the model trains, so that tools' connections stay alive."""
    return asyncio.run_coroutine_threadsafe(without_exit(awaitable), _background_loop()).result()


def run_here(awaitable: Awaitable[Any]) -> Any:
    """Runs it in this thread, where it may use signals and what a file has opened, such as an SQLite connection."""
    has_loop = False
    with suppress(RuntimeError):
        has_loop = asyncio.get_running_loop().is_running()  # as a notebook's thread has
    return run_in_background(awaitable) if has_loop else _callers_loop().run_until_complete(without_exit(awaitable))


async def call(function: Callable[[], Any]) -> Any:
    """Calls a function that may be async. One that isn't gets a thread, so that it holds up no other."""
    returned = function() if inspect.iscoroutinefunction(function) else await _off_loop(function)
    return await without_exit(returned) if inspect.isawaitable(returned) else returned


async def _off_loop(function: Callable[[], Any]) -> Any:
    def run() -> Any:
        try:
            return function()
        except (SystemExit, StopIteration) as error:  # asyncio's futures can't carry these
            raise _as_error(error) from error

    return await asyncio.wrap_future(in_thread(run))


async def without_exit(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except (SystemExit, KeyboardInterrupt) as error:  # these would stop the loop
        raise _as_error(error) from error


def _as_error(error: BaseException) -> RuntimeError:
    what = f"called sys.exit({error.code!r})" if isinstance(error, SystemExit) else f"raised {type(error).__name__}"
    return RuntimeError(f"it {what}")
