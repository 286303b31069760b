"""Putting the page together, and writing it."""

import json
import logging
import os
from collections.abc import Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from plait.errors import Refusal, printable, some
from plait.training.report.charts import Pen, charts_of
from plait.training.report.diagram import Diagram
from plait.training.report.history import History, is_run
from plait.training.run_folder import RunFolder, replace_file

log = logging.getLogger("plait")

_LONGEST_VALUE = 2000


class _Setting(NamedTuple):
    key: str
    values: list[str]
    """One for each run whose recipe could be read."""


def write_report(paths: Sequence[Path], output: Path | None) -> None:
    try:
        if output is not None:
            _check_output(output)
        paths = _without_strays(paths)
        folders = list(dict.fromkeys(path.resolve() for path in paths))
        runs = [History.of(folder, name) for folder, name in zip(folders, _names(folders), strict=True)]
    except OSError as error:
        raise Refusal(f"{error.filename} can't be used: {error.strerror}. Check what it is, and whose.") from None
    for run in runs:
        for trouble in run.troubles:
            log.warning("%s: %s", run.name, trouble)
    output = output or RunFolder(paths[0]).report
    if not os.access(output.parent, os.W_OK):
        raise Refusal(f"The report can't be written to {output.parent}. Choose another place with --output FILE.html.")
    replace_file(output, _page(runs))
    log.info("The report is in %s", output)


def _without_strays(paths: Sequence[Path]) -> Sequence[Path]:
    """`runs/*` also names logs and earlier reports. A path that doesn't exist is a typo, and stays to be refused."""
    kept = [path for path in paths if is_run(path) or not path.exists()]
    if kept and (strays := [str(path) for path in paths if path not in kept]):
        log.warning("These are no runs, and are left out: %s.", some(strays))
    return kept or paths


def _check_output(output: Path) -> None:
    if output.is_dir():
        raise Refusal(f"--output {output} is a folder. Name a file, such as {output / 'report.html'}.")
    if output.exists() and output.suffix.lower() not in (".html", ".htm"):
        raise Refusal(f"--output {output} exists, and is no HTML page. Name a new file, such as report.html.")
    if not output.parent.is_dir():
        raise Refusal(f"--output {output} lies in a folder that doesn't exist. Make {output.parent} first.")


def _names(folders: list[Path]) -> list[str]:
    """As much of their paths as tells them apart."""
    names = [folder.name for folder in folders]
    if len(set(names)) == len(names):
        return names
    return [str(folder.relative_to(os.path.commonpath(folders))) for folder in folders]


def _page(runs: list[History]) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
    )
    environment.filters |= {"number": _number, "duration": _duration}
    compared = [place for place, run in enumerate(runs) if run.settings]
    settings = _settings([runs[place] for place in compared])
    diagrams: dict[Diagram, list[int]] = {}
    for place, run in enumerate(runs):
        if run.layout:
            diagrams.setdefault(Diagram.of(run.layout), []).append(place)
    return environment.get_template("page.html").render(
        runs=runs,
        pens=[Pen.of(place) for place in range(len(runs))],
        scores=[name for name in ("loss", "eval_loss", "reward") if any(name in run.curves for run in runs)],
        charts=charts_of(runs),
        diagrams=diagrams,
        compared=compared,
        differing=[setting for setting in settings if len(set(setting.values)) > 1],
        shared=[setting for setting in settings if len(set(setting.values)) == 1],
        now=f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
    )


def _settings(runs: list[History]) -> list[_Setting]:
    """`model.lora` is null in a run without LoRA, and a section in one with it. Its keys then tell the difference."""
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    sections = {key.rpartition(".")[0] for key in keys}
    values = {key: [run.settings.get(key) for run in runs] for key in keys}
    return [
        _Setting(key, list(map(_text, own)))
        for key, own in values.items()
        if key not in sections or any(value is not None for value in own)
    ]


def _text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}… ({len(text):,} characters)"


def _number(value: float | None, form: str, unit: float = 1) -> str:
    return "\N{EN DASH}" if value is None else format(value / unit, form)


def _duration(seconds: float | None) -> str:
    if seconds is None or not 60 <= seconds < timedelta.max.days:
        return _number(seconds, ".3g") + " s" * (seconds is not None)
    return str(timedelta(seconds=round(seconds)))
