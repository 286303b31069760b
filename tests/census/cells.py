"""A type's row of the census, and the file that keeps it."""

import json
from pathlib import Path
from typing import NamedTuple

import plait

ZERO = "ZeRO-3"
LAYOUTS = {
    ZERO: plait.Layout(data=2, zero=3, recompute=0),
    "tensor 2": plait.Layout(data=1, tensor=2, zero=0, recompute=0),
    "pipeline 2": plait.Layout(data=1, pipeline=2, zero=0, recompute=0),
}
BF16, EXPORT, ADAPTER = "bf16", "export", "adapter"
COLUMNS = [*LAYOUTS, BF16, EXPORT, ADAPTER]
RESULTS = Path(__file__).parents[2] / "build" / "census"


class Cell(NamedTuple):
    verdict: str
    """It is right, refused or unproven; or in capitals, which fails the census, wrong or crashed."""
    note: str = ""
    split: int | None = None
    worst_error: float = 0.0

    def __str__(self):
        return self.verdict + (f", {self.split}% split" if self.split is not None else "")


def save_row(model_type, row):
    RESULTS.mkdir(parents=True, exist_ok=True)
    (partial := RESULTS / f"{model_type}.partial").write_text(json.dumps(row))
    partial.replace(RESULTS / f"{model_type}.json")


def load_row(model_type):
    """Return the cells that earlier runs have found, by column."""
    file = RESULTS / f"{model_type}.json"
    cells = json.loads(file.read_text()) if file.exists() else {}
    return {column: Cell(*cells[column]) for column in COLUMNS if column in cells}
