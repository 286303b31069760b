"""What `plait plan --try` has measured, on disk as one JSON file for each layout. This module doesn't import torch.

A file that is damaged or too old is passed over.
"""

import hashlib
import logging
import os
import secrets
import shutil
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from plait.data.cache_folder import DAYS_KEPT, make_private_dir, token_cache_dir
from plait.errors import explain_write_errors

log = logging.getLogger("plait")

_Positive = Annotated[float, Field(gt=1e-9, lt=1e18)]
_SECONDS_KEPT = DAYS_KEPT * 24 * 3600


class Measurement(BaseModel):
    hardware: str
    """The processor or GPU, and the precision."""
    rates: tuple[_Positive, _Positive]
    """The FLOP/s and the bandwidth that the estimate was made with."""
    model: str
    workload: str
    """A digest of all but the layout that decides a step's work."""
    layout: str
    mesh: str
    shares: dict[str, Annotated[float, Field(ge=-1, le=1)]]
    """How the estimate divides the step, by the fields of `Seconds`."""
    estimated_seconds: _Positive
    """Before any correction."""
    measured_seconds: _Positive | None
    """It is `None` if the layout ran out of memory."""
    date: float = Field(gt=0, lt=2**34, default_factory=time.time)
    versions: str = Field(default_factory=lambda: _versions())


def measurements_dir() -> Path:
    """Each user has a folder of their own, beside the token cache."""
    return token_cache_dir().with_name(f"measurements-{os.getuid()}")


def read_measurements() -> list[Measurement]:
    """Return the newest first. Other versions of plait and torch have other estimates and other speeds."""
    found, versions = [], _versions()
    for file in measurements_dir().glob("*.json"):
        with suppress(OSError, ValidationError):
            found.append(Measurement.model_validate_json(file.read_bytes()))
    usable = (each for each in found if each.versions == versions and abs(time.time() - each.date) < _SECONDS_KEPT)
    return sorted(usable, key=lambda each: -each.date)


def save_measurements(measurements: list[Measurement]) -> None:
    """Each replaces any earlier one of the same run. A cache that can't be written costs only a warning."""
    folder = measurements_dir()
    try:
        make_private_dir(folder)
        for each in measurements:
            name = hashlib.sha256(repr((each.hardware, each.workload, each.layout)).encode()).hexdigest()
            temporary = folder / f"{name}.{secrets.token_hex(4)}.tmp"
            temporary.write_text(each.model_dump_json())
            temporary.replace(folder / f"{name}.json")
    except OSError as error:
        log.warning("The measurements couldn't be kept in %s: %s.", folder, error.strerror or error)
        return
    for file in folder.glob("*"):  # `plait cache --clear` may have removed the folder
        with suppress(OSError):  # another process may be removing it
            if time.time() - file.stat().st_mtime > _SECONDS_KEPT:
                file.unlink()


def clear_measurements() -> None:
    with explain_write_errors("The planner's measurements", measurements_dir()), suppress(FileNotFoundError):
        shutil.rmtree(measurements_dir())


def _versions() -> str:
    return f"plait {version('plait')}, torch {version('torch')}"
