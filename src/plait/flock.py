"""Advisory file locks, for file systems that have them and for those that don't."""

import fcntl
from typing import IO, Any, Literal


def try_lock(file: IO[Any], shared: bool = False) -> Literal["held", "taken", "unsupported"]:
    """Try to lock `file`, without waiting. The system releases the lock when the file is closed or the process ends.

    The result is "taken" if another holder has the lock, and "unsupported" if the file system has no `flock`.
    """
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return "taken"
    except OSError:
        return "unsupported"
    return "held"
