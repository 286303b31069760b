"""Puts the report's page together, and writes it."""

import json
import logging
import os
import re
from collections.abc import Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from plait.errors import Refusal, list_some, printable
from plait.training.monitor.report.charts import LineStyle, draw_charts
from plait.training.monitor.report.diagram import Diagram
from plait.training.monitor.report.history import History, SettingValue, is_run
from plait.training.run.folder import RunFolder, replace_file

log = logging.getLogger("plait")

_LONGEST_VALUE = 2000
_SCORES = ("loss", "eval_loss", "eval_accuracy", "reward")


class _SettingRow(NamedTuple):
    key: str
    values: list[str]
    """It has one value for each run whose recipe could be read."""
    differs: bool
    """Whether the runs differ in it, if only in a part that is redacted."""


def write_report(paths: Sequence[Path], output: Path | None) -> None:
    """Writes one page about the runs in `paths`, by default into the first one's folder."""
    try:
        if output is not None:
            _check_output(output)
        paths = _without_strays(paths)
        folders = list(dict.fromkeys(path.resolve() for path in paths))
        runs = [History.of(folder, name) for folder, name in zip(folders, _names(folders), strict=True)]
    except OSError as error:
        raise Refusal(f"{error.filename} can't be used: {error.strerror}. Check what it is, and whose.") from None
    for run in runs:
        for warning in run.warnings:
            log.warning("%s: %s", run.name, warning)
    output = output or _default_output(paths[0], runs)
    if not os.access(output.parent, os.W_OK):
        raise Refusal(f"The report can't be written to {output.parent}. Choose another place with --output FILE.html.")
    replace_file(output, _page(runs))
    log.info("The report is in %s", output)


def _without_strays(paths: Sequence[Path]) -> Sequence[Path]:
    """`runs/*` also names logs and earlier reports. A path that doesn't exist is a typo, and stays to be refused."""
    kept = [path for path in paths if is_run(path) or not path.exists()]
    if kept and (strays := [str(path) for path in paths if path not in kept]):
        log.warning("These are no runs, and are left out: %s.", list_some(strays))
    return kept or paths


def _check_output(output: Path) -> None:
    if output.is_dir():
        raise Refusal(f"--output {output} is a folder. Name a file, such as {output / 'report.html'}.")
    if output.exists() and output.suffix.lower() not in (".html", ".htm"):
        raise Refusal(f"--output {output} exists, and is no HTML page. Name a new file, such as report.html.")
    if not output.parent.is_dir():
        raise Refusal(f"--output {output} lies in a folder that doesn't exist. Make {output.parent} first.")


def _default_output(first: Path, runs: list[History]) -> Path:
    """Each comparison has a file of its own, beside the first run's report."""
    report, others = RunFolder(first).report, "+".join(run.name for run in runs[1:])
    if others and not re.fullmatch(r"[\w.+=-]{1,100}", others, re.ASCII):
        others = f"{crc32(os.fsencode(others)):08x}"
    return report.with_stem(f"{report.stem}-vs-{others}") if others else report


def _names(folders: list[Path]) -> list[str]:
    """Names each folder by no more of its path than tells it from the others."""

    def name(folder: Path) -> str:
        endings = (folder.parts[-length:] for length in range(1, len(folder.parts) + 1))
        unique = (end for end in endings if sum(other.parts[-len(end) :] == end for other in folders) == 1)
        return str(Path(*next(unique)))

    return list(map(name, folders))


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
    compared = [index for index, run in enumerate(runs) if run.settings]
    settings = _settings([runs[index] for index in compared])
    diagrams: dict[Diagram, list[int]] = {}
    for index, run in enumerate(runs):
        if run.layout:
            diagrams.setdefault(Diagram.of(run.layout), []).append(index)
    return environment.get_template("page.html").render(
        runs=runs,
        line_styles=[LineStyle.of(index) for index in range(len(runs))],
        scores=[name for name in _SCORES if any(name in run.curves for run in runs)],
        first_with_samples=next((index for index, run in enumerate(runs) if run.samples or run.rollouts), None),
        has_best=any(run.best for run in runs),
        has_mfu=any("mfu" in run.curves for run in runs),
        charts=draw_charts(runs),
        diagrams=diagrams,
        compared=compared,
        differing=[setting for setting in settings if setting.differs],
        shared=[setting for setting in settings if not setting.differs],
        now=f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
    )


def _settings(runs: list[History]) -> list[_SettingRow]:
    """`model.lora` is null in a run without LoRA, and a section in one with it. Its keys then tell the difference."""
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    sections = {key.rpartition(".")[0] for key in keys}
    values = {key: [run.settings.get(key, SettingValue()) for run in runs] for key in keys}
    return [
        _SettingRow(key, [_text(each.shown) for each in of_runs], len({repr(each.given) for each in of_runs}) > 1)
        for key, of_runs in values.items()
        if key not in sections or any(each.given is not None for each in of_runs)
    ]


def _text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}… ({len(text):,} characters)"


def _number(value: float | None, form: str, unit: float = 1) -> str:
    return "\N{EN DASH}" if value is None else format(value / unit, form)


def _duration(seconds: float | None) -> str:
    if seconds is None or not 60 <= seconds < timedelta.max.days:
        return _number(seconds, ".3g") + ("" if seconds is None else " s")
    return str(timedelta(seconds=round(seconds)))
