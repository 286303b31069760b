"""One event loop for all async code of users. It lives as long as the process, so their clients can be reused."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import cache
from typing import Any


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="plait-event-loop", daemon=True).start()
    return loop


def start(awaitable: Awaitable[Any]) -> Future[Any]:
    """Runs it beside the others that have been started. Cancelling the future cancels it."""
    return asyncio.run_coroutine_threadsafe(_without_exit(awaitable), _loop())


async def call(function: Callable[[], Any]) -> Any:
    """Calls a function that may be async. One that isn't gets a thread, so that it holds up no other."""
    returned = function() if inspect.iscoroutinefunction(function) else await asyncio.wrap_future(_in_thread(function))
    return await _without_exit(returned) if inspect.isawaitable(returned) else returned


def _in_thread(function: Callable[[], Any]) -> Future[Any]:
    """A pool's threads would keep the process alive if a function never returns."""
    future = Future[Any]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except (SystemExit, StopIteration) as error:  # asyncio's futures can't carry these
            future.set_exception(_as_error(error))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


async def _without_exit(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except (SystemExit, KeyboardInterrupt) as error:  # these would stop the loop
        raise _as_error(error) from error


def _as_error(error: BaseException) -> RuntimeError:
    what = f"called sys.exit({error.code!r})" if isinstance(error, SystemExit) else f"raised {type(error).__name__}"
    return RuntimeError(f"it {what}")
