"""A type's row of the census, and the file in the repository that keeps all rows."""

import json
from pathlib import Path
from typing import NamedTuple

import plait

ZERO, TENSOR, PIPELINE, EXPERT, CONTEXT = "ZeRO-3", "tensor 2", "pipeline 2", "expert 2", "context 2"
SHARDED, GATHERED = "sharded", "gathered"
LAYOUTS = {
    ZERO: plait.Layout(data=2, zero=3, recompute=0),
    TENSOR: plait.Layout(data=1, tensor=2, zero=0, recompute=0),
    PIPELINE: plait.Layout(data=1, pipeline=2, zero=0, recompute=0),
    EXPERT: plait.Layout(data=2, expert=2, zero=3, recompute=0),
    CONTEXT: plait.Layout(data=1, context=2, zero=3, recompute=0, tile_tokens=1024),
}
BF16, EXPORT, ADAPTER, QLORA, IMAGES = "bf16", "export", "adapter", "QLoRA", "images"
COLUMNS = [*LAYOUTS, BF16, EXPORT, ADAPTER, QLORA, IMAGES]
RESULTS = Path(__file__).with_name("results.jsonl")


class Cell(NamedTuple):
    verdict: str
    """It is right, refused or unproven; or in capitals, which fails the census, wrong or crashed."""
    note: str = ""
    split: int | str | None = None
    """The percentage of weights that are split, or under context parallel whether tokens are sharded or gathered."""
    worst_error: float = 0.0
    """It isn't saved, since it changes with every machine."""

    def __str__(self):
        split = f"{self.split}% split" if isinstance(self.split, int) else self.split
        return ", ".join(filter(None, [self.verdict, split]))


DASH = Cell("-")
"""A dense type's cell under expert parallel, and a text model's for images."""


def save_rows(rows):
    lines = [
        json.dumps({"type": name} | {column: _stored(row[column]) for column in COLUMNS if column in row}) + "\n"
        for name, row in sorted(rows.items())
    ]
    (partial := RESULTS.with_suffix(".partial")).write_text("".join(lines))
    partial.replace(RESULTS)


def _stored(cell):
    return cell[:3] if cell.note or cell.split is not None else cell.verdict


def load_rows():
    """Return the cells that earlier runs have found, by type and column."""
    return {
        row["type"]: {column: _loaded(row[column]) for column in COLUMNS if column in row}
        for row in map(json.loads, RESULTS.read_text().splitlines())
    }


def _loaded(stored):
    return Cell(stored) if isinstance(stored, str) else Cell(*stored)
