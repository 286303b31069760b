"""torch's flight recorder, which keeps each rank's latest NCCL collectives in a ring buffer.

NCCL waits on the GPU, so a Python stack can't show which collective hangs. torch would write the buffer out when a
collective times out, but the watchdog ends the job before that, and so it calls `dump` itself.
"""

import os
import shlex
from pathlib import Path

from plait import compat

# torch reads the first of each pair that is set. The second is the older name.
_SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_PREFIX_VARIABLES = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
_BUFFER_SIZE = 2000


def enable() -> None:
    """Switch the recorder on, unless the user has set its size. This must come before the first process group."""
    if not any(name in os.environ for name in _SIZE_VARIABLES):
        os.environ[_SIZE_VARIABLES[0]] = str(_BUFFER_SIZE)


def is_enabled() -> bool:
    return _first_set(_SIZE_VARIABLES) not in (None, "0")


def dump_prefix(hang_id: str) -> str:
    """Return the path that each rank's number is appended to: the user's, or one in a new folder for this hang."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return _first_set(_PREFIX_VARIABLES) or str(Path(cache, "torch", "flight_recorder", hang_id, "rank_"))


def dump(prefix: str, rank: int) -> None:
    """Write this rank's buffer in the format that `torchfrtrace` reads."""
    trace, file = compat.dump_nccl_trace(), Path(f"{prefix}{rank}")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(trace)


def describe_dump(prefix: str, is_complete: bool) -> str:
    """Say where the dumps are and how to read them. `is_complete` is whether every rank has written one."""
    first = Path(f"{prefix}0").absolute()
    command = ["torchfrtrace", str(first.parent), "--prefix", first.name.removesuffix("0")]
    if not is_complete:
        command.append("--allow-incomplete-ranks")
    return (
        f"The ranks' latest NCCL collectives are in {first.parent}, as each rank's machine sees that folder. "
        f"To compare them, run: {shlex.join(command)}"
    )


def _first_set(names: tuple[str, ...]) -> str | None:
    return next((os.environ[name] for name in names if name in os.environ), None)
