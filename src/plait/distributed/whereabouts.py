"""Where a rank's program is, as seen from another thread, and a report on ranks that don't come together."""

import linecache
import sys
import threading
import time
import traceback
from collections.abc import Mapping
from concurrent.futures import thread as thread_pools
from typing import NamedTuple

import torch

from plait.watched import ENGINE_CALLS, WAITS, Waits

BACKGROUND_THREAD = "plait-background"

WAITS[thread_pools._python_exit.__code__] = Waits.FOR_BACKGROUND  # an ending program joins its thread pools there
_C10D = torch.distributed.distributed_c10d.__file__
_NOISE = (
    "/multiprocessing/",
    "/typer/",
    "/click/",
    "<frozen",
    "/nn/modules/module.py",
    "/concurrent/",
    "/threading.py",
)
_FRAMES_OF_THE_LATE, _FRAMES_OF_THE_WAITING = 12, 4


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    waits: str | None
    engine_call: str | None


class Whereabouts(NamedTuple):
    """Two that are equal mean that the rank hasn't moved between them."""

    stack: list[Frame]
    waits: bool
    worked: float
    """The thread's processor time, which tells one long wait from many short ones at the same line."""

    @classmethod
    def of(cls, thread: int, device: torch.device) -> "Whereabouts":
        stack = _stack(thread)
        if any(frame.waits == Waits.FOR_BACKGROUND for frame in stack):
            helpers = (other.ident for other in threading.enumerate() if other.name.startswith(BACKGROUND_THREAD))
            stack += _stack(next(helpers, None))
        if stack and (stack[-1].waits == Waits.FOR_RANKS or stack[-1].file == _C10D):
            has_clock = hasattr(time, "pthread_getcpuclockid")
            return cls(stack, True, time.clock_gettime(time.pthread_getcpuclockid(thread)) if has_clock else 0)
        # NCCL waits on the GPU, and the host spins wherever it next needs a result.
        return cls(stack, device.type == "cuda" and not torch.cuda.default_stream(device).query(), 0)

    @property
    def call(self) -> str | None:
        """The engine's method that is under way."""
        return next((frame.engine_call for frame in self.stack if frame.engine_call), None)

    @property
    def leaves_it_to_the_first(self) -> bool:
        """Whether it waits for work that is rank 0's alone, such as a probe or an export."""
        return any(frame.waits == Waits.FOR_RANK0 for frame in self.stack)


def _stack(thread: int | None) -> list[Frame]:
    top = sys._current_frames().get(thread or 0)
    places = [(frame.f_code, line) for frame, line in traceback.walk_stack(top)] if top else []
    return [
        Frame(code.co_filename, line, code.co_name, WAITS.get(code), ENGINE_CALLS.get(code))
        for code, line in reversed(places)
    ]


def report(everyones: Mapping[int, Whereabouts], size: int, seconds: float | None) -> str:
    """`seconds` are how long a rank has waited; `None` if the alarm is about one that has gone."""
    silent = [rank for rank in range(size) if rank not in everyones]
    late = sorted([*silent, *(rank for rank, where in everyones.items() if not where.waits)])
    if seconds is None:
        lines = [f"{_name(silent) if silent else 'A rank'} stopped answering: a process or a machine has gone."]
    elif late:
        lines = [f"{_name(late)} {_verb(late, 'is', 'are')} late: the others have waited for {seconds:g} seconds."]
    else:
        lines = [f"All ranks have waited for {seconds:g} seconds, so their calls differ, or the network is down."]
    if silent and seconds is not None:
        lines.append(f"{_name(silent)} gave no stack: stopped, gone, or held up in code that blocks all its threads.")
    alike: dict[str, list[int]] = {}
    for rank, where in sorted(everyones.items(), key=lambda item: (item[1].waits, item[0])):
        alike.setdefault(_describe(where), []).append(rank)
    lines += [f"{_name(ranks)}, {text}" for text, ranks in alike.items()]
    if seconds is not None:
        lines.append("If nothing is wrong but the pace, raise train.hang_timeout (hang_timeout= of plait.launch).")
    return "\n".join(lines)


def _describe(where: Whereabouts) -> str:
    frames = [frame for frame in where.stack if not any(noise in frame.file for noise in _NOISE)]
    inside = f" inside `{where.call}`" if where.call else ""
    if where.waits:
        place = next((frame for frame in frames if frame.file == _C10D), frames[-1])
        heading = f"waiting in {place.function}{inside}:"
        frames = [frame for frame in frames if "/torch/" not in frame.file][-_FRAMES_OF_THE_WAITING:]
    else:
        heading, frames = f"busy{inside}:", frames[-_FRAMES_OF_THE_LATE:]
    shown = (
        f'  File "{file}", line {line}, in {function}\n    {linecache.getline(file, line).strip()}'.rstrip()
        for file, line, function, *_ in frames
    )
    return "\n".join([heading, *shown])


def _name(ranks: list[int]) -> str:
    return f"{_verb(ranks, 'Rank', 'Ranks')} {', '.join(map(str, ranks))}"


def _verb(ranks: list[int], one: str, several: str) -> str:
    return one if len(ranks) == 1 else several
