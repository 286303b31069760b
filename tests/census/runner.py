"""Checking types side by side, each on two pooled ranks."""

import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from multiprocessing.util import Finalize
from pathlib import Path

from plait.distributed.fork_server import PRELOAD
from plait.errors import first_line
from plait.models.tiny import silence_transformers
from plait.tools.check.verdict import Crash
from tests.census.cells import DASH, EXPERT, IMAGES, LAYOUTS, Cell
from tests.census.checks import check_columns
from tests.census.configs import GROUPS, default_config, is_mixture
from tests.support import pool

HANG_TIMEOUT = 120
MAX_IDLE_BYTES = 1.5 * 2**30
LOGS = Path(__file__).parents[2] / "build" / "census"


def row_of(model_type, columns):
    applies = {EXPERT: EXPERT in columns and is_mixture(model_type), IMAGES: model_type in GROUPS["image-text"]}
    if dashes := {column: DASH for column in columns if not applies.get(column, True)}:
        others = [column for column in columns if column not in dashes]
        return (row_of(model_type, others) if others else {}) | dashes
    with tempfile.TemporaryDirectory(prefix="plait-census-") as name, silence_transformers():
        try:
            default_config(model_type).save_pretrained(Path(name) / "config")
        except Exception as error:
            return dict.fromkeys(columns, Cell("refused", f"It has no default config: {first_line(error)}"))
        try:
            return pool.launch(check_columns, 2, Path(name), columns, device="cpu", hang_timeout=HANG_TIMEOUT)
        except Crash as crash:
            reason, details = crash.args[0].first_difference, traceback.format_exc()
        except Exception as error:
            reason, details = f"{type(error).__name__}: {first_line(error)}", traceback.format_exc()
        finally:
            pool.shut_down_if_above(MAX_IDLE_BYTES)
    if len(columns) == 1:
        LOGS.mkdir(parents=True, exist_ok=True)
        (LOGS / f"{model_type} {columns[0]}.log").write_text(details)
        return dict.fromkeys(columns, Cell("CRASHED", reason))
    return {column: row_of(model_type, [column])[column] for column in columns}  # to find those that crash


def check_types(columns, jobs):
    """Yield each type with its row as it is finished. `columns` has those to check, by type."""
    with ProcessPoolExecutor(jobs, get_context("spawn"), _start_worker) as workers:
        names = {workers.submit(row_of, name, own): name for name, own in columns.items()}
        for done in as_completed(names):
            row = done.result()
            notes = " ".join(dict.fromkeys(cell.note for cell in row.values()))
            worst = max((cell.worst_error for column, cell in row.items() if column in (*LAYOUTS, IMAGES)), default=0)
            print(f"{names[done]:26}", *(f"{cell!s:8}" for cell in row.values()), f"{worst:.0e}", notes, flush=True)
            yield names[done], row


def _start_worker():
    PRELOAD[:0] = ["tests.support.preload", check_columns.__module__]
    Finalize(None, pool.shut_down, exitpriority=0)  # or the worker would wait for its ranks as it exits
