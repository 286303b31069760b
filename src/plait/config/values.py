"""The types of value that a recipe's keys take, with their parsers."""

import re
from collections.abc import Callable
from datetime import date
from math import ceil
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from plait.config.data_formats import COLUMN_NAMES, IGNORE, TEXT_ROLES, file_format
from plait.errors import without_secrets

_UNITS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hr": 3600, "hour": 3600}
_UNITS |= {"d": 86400, "day": 86400}
_UNITS |= {f"{word}s": size for word, size in _UNITS.items() if len(word) > 1}
CHATML = "chatml"
_HUB_NAME = r"(?a)\w[\w.-]*/\w[\w.-]*"
_TEMPLATE_SUFFIX = r"(?i)\.(jinja2?|j2|te?mpl|tpl|txt|json)$"
_PART = r"(\d+(?:\.\d+)?)\s*([a-z]+)\s*"


def parse_duration(duration: str | float) -> float:
    """Returns the seconds in a number, in `90s`, `10m` or `1h30m`, or in Slurm's `1-12:00:00`."""
    if not isinstance(duration, str):
        seconds = float(duration)
    elif clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", duration.strip()):
        seconds = sum(int(part or 0) * _UNITS[unit] for part, unit in zip(clock.groups(), "dhms", strict=True))
    elif re.fullmatch(f"(?:{_PART})+", text := duration.strip().lower()):
        seconds = sum(float(count) * _UNITS.get(unit, float("nan")) for count, unit in re.findall(_PART, text))
    else:
        seconds = 0
    if not 0 < seconds < 1e9:
        raise ValueError("input should be a duration above zero, such as 90s, 10m, 1h30m or 1:30:00")
    return seconds


def parse_epochs(every: object) -> float | None:
    """Returns the number in `epoch` or `0.25 epochs`, or `None` for an interval of another kind."""
    match = re.fullmatch(r"(\d*\.?\d+(?:e-?\d\d?)?)?\s*epochs?", str(every).strip().lower())
    return float(match[1] or 1) or None if match else None


def in_steps(every: int | str | None, steps_per_epoch: Callable[[], int]) -> int | str | None:
    """Turns an interval in epochs into steps, and leaves any other as it is."""
    return ceil(round(epochs * steps_per_epoch(), 3)) or 1 if (epochs := parse_epochs(every)) else every


def is_code_reference(name: str) -> bool:
    """Returns whether `name` points into a Python file, as `reward.py:score` does."""
    return re.search(r"\.py(:|$)", name) is not None


def _from_path(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


def _absolute(path: str) -> str:
    """Makes a path absolute, since a stored recipe must mean the same from any working folder."""
    return str(Path(path).expanduser().absolute())


def absolute_if_folder(name: str) -> str:
    return _absolute(name) if Path(name).expanduser().exists() else name


def absolute_unless_on_hub(name: str) -> str:
    is_remote = "://" in name or (re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not file_format(name))
    return absolute_if_folder(name) if is_remote else _absolute(name)


def template_or_file(template: str) -> str:
    """Returns Jinja, `chatml` and a hub name as they are, and else an absolute path. What exists here comes first."""
    if "{" in template or (template == CHATML and not Path(template).is_file()):
        return template
    is_hub_name = re.fullmatch(_HUB_NAME, template) and not re.search(_TEMPLATE_SUFFIX, template)
    return absolute_if_folder(template) if is_hub_name else _absolute(template)


def repository_name(name: str) -> str:
    """A token, or a switch as other trainers have it, would be a valid name."""
    is_name = re.fullmatch(r"(?a)(?!.*(--|\.\.|\.git$))(\w[\w.-]{0,95}/)?\w([\w.-]{0,94}\w)?", name)
    if not is_name or name.lower() in ("true", "false", "none") or without_secrets(name) != name:
        raise ValueError("input should be a repository as OWNER/NAME or NAME, with no address and no token")
    return name


def template_variables(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    if not all(str(name).isidentifier() for name in values):
        raise ValueError("its keys should be names of the template's variables")
    return {name: str(value) if isinstance(value, date) else value for name, value in values.items()}


def _column_names(names: Any) -> Any:
    if not isinstance(names, dict):
        return {} if names is None else names
    if unknown := [str(role) for role in names if role not in (*COLUMN_NAMES, IGNORE)]:
        raise ValueError(
            f"{unknown[0]!r} is no part that a column plays. Those are {', '.join(COLUMN_NAMES)} and {IGNORE}"
        )
    lists = {role: list(columns) if isinstance(columns, list | tuple) else [columns] for role, columns in names.items()}
    lists = {role: [str(name) if type(name) is int else name for name in columns] for role, columns in lists.items()}
    if wrong := [role for role, columns in lists.items() if columns[1:] and role not in (*TEXT_ROLES, IGNORE)]:
        raise ValueError(f"`{wrong[0]}` takes a single column")
    given = {role: columns for role, columns in lists.items() if columns not in ([], [None])}
    return {role: columns if role == IGNORE or columns[1:] else columns[0] for role, columns in given.items()}


def file_and_function(reference: str) -> str:
    file, _, function = reference.rpartition(":")
    if not file or not function.isidentifier():
        raise ValueError("input should be a Python file and the name of a function in it, as FILE:FUNCTION")
    return f"{_absolute(file)}:{function}"


def one_or_many(value: Any) -> list[Any]:
    """Returns nothing, a single value, or several as a list."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def as_list(value: Any) -> Any:
    """Accepts nothing, a single string or a tuple where a list is expected. The rest is left to validation."""
    return one_or_many(value) if isinstance(value, str | tuple | None) else value


def whole_or_share(value: float) -> float:
    if value >= 1 and value % 1:
        raise ValueError("input should be a whole number of steps, or a share below 1")
    return int(value) if value % 1 == 0 else value


def _duration(value: Any) -> Any:
    parse_duration(value if type(value) in (int, float, str) else 0)
    return value


def _steps_or_duration(value: Any) -> Any:
    if value is None or value == "never":
        return None
    if parse_epochs(value):
        return value
    try:
        return value if type(value) is int and value > 0 else _duration(value if type(value) is str else 0)
    except ValueError:
        raise ValueError(
            "input should be a number of steps from 1, a duration such as 30m, epochs such as `0.5 epochs`, or never"
        ) from None


def _steps_or_epochs(value: Any) -> Any:
    if not (value is None or (type(value) is int and value > 0) or parse_epochs(value)):
        raise ValueError("input should be a number of steps from 1, or epochs such as `0.5 epochs`")
    return value


def _day(value: Any) -> str:
    try:
        return date.fromisoformat(str(value)).isoformat()
    except ValueError:
        raise ValueError("input should be a day, as YYYY-MM-DD") from None


def _switch_or_step(value: Any) -> Any:
    if not (value is None or isinstance(value, bool) or (isinstance(value, int) and value > 0)):
        raise ValueError("input should be true, false, or the number of a step from 1")
    return value or False


SwitchOrStep = Annotated[bool | int, BeforeValidator(_switch_or_step)]
Duration = Annotated[int | float | str, BeforeValidator(_duration)]
Every = Annotated[int | str | None, BeforeValidator(_steps_or_duration)]
StepsOrEpochs = Annotated[int | str | None, BeforeValidator(_steps_or_epochs)]
Text = Annotated[str, BeforeValidator(_from_path), Field(min_length=1)]
File = Annotated[Text, AfterValidator(_absolute)]
Count = Annotated[int, Field(ge=1)]
Steps = Annotated[list[Count], BeforeValidator(lambda steps: [steps] if type(steps) is int else as_list(steps))]
Day = Annotated[str, BeforeValidator(_day)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, lt=1)]
Precision = Literal["fp32", "bf16", "fp16", "fp64"]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Names = Annotated[list[str], BeforeValidator(as_list)]
ColumnNames = Annotated[dict[str, Text | list[Text]], BeforeValidator(_column_names)]
Name = Annotated[Text, AfterValidator(absolute_if_folder)]
"""The name of a folder, or of a repository on a hub."""
