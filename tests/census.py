"""`plait check` on the default config of every causal language model type of transformers, under each axis.

A run over all types writes docs/model-types.md. It fails if a cell is wrong, or crashes where it should be refused.
"""

import argparse
import re
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import plait
from plait.errors import first_line
from plait.models.tiny import silence_transformers

PAGE = Path(__file__).parents[1] / "docs" / "model-types.md"
LAYOUTS = {
    "ZeRO-3": plait.Layout(data=2, zero=3, recompute=0),
    "tensor 2": plait.Layout(data=1, tensor=2, zero=0, recompute=0),
    "pipeline 2": plait.Layout(data=1, pipeline=2, zero=0, recompute=0),
}
# Settings that some default configs leave open, and without which the stock model doesn't run.
OPEN_SETTINGS = {
    "head_dim": 64,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "default_language": "en_XX",
}
# Those that plait's refusals ask for.
REMEDIES = {"layerdrop": 0.0, "decoder_layerdrop": 0.0, "rescale_every": 0}
REALLY_SPLIT = 90
"""Percent of the blocks' weights."""


class Cell(NamedTuple):
    verdict: str
    note: str = ""
    split: int | None = None
    worst_error: float = 0.0

    @property
    def is_right(self):
        return self.verdict == "right"

    def __str__(self):
        return self.verdict + (f", {self.split}% split" if self.split is not None else "")


def default_config(model_type):
    config = transformers.AutoConfig.for_model(model_type)
    text = config.get_text_config(decoder=True)
    text.update({key: value for key, value in OPEN_SETTINGS.items() if vars(text).get(key, 0) is None})
    text.update({key: value for key, value in (REMEDIES | {"is_decoder": True}).items() if key in vars(text)})
    return config


def judge(folder, layout):
    try:
        verdict = plait.check(folder, layout=layout)
    except plait.Refusal as refusal:
        return Cell("refused", first_line(refusal).replace(f"model.name={folder}", "It"))
    except Exception as error:
        return Cell("CRASHED", f"{type(error).__name__}: {first_line(error)}")
    if not verdict.ok:
        return Cell("WRONG" if verdict.errors else "CRASHED", verdict.first_difference)
    said = " ".join(verdict.remarks)
    split = re.search(r"split (\d+)%", said)
    note = "The stock model doesn't run in fp64, so it is checked in fp32." * ("run in fp64" in said)
    note += " Its tiny model doesn't load back, so loading and export aren't checked." * ("load back" in said)
    return Cell("right", note.strip(), split and int(split[1]), verdict.worst_error)


def row_of(model_type, columns):
    with tempfile.TemporaryDirectory() as folder, silence_transformers():
        try:
            default_config(model_type).save_pretrained(folder)
        except Exception as error:
            return dict.fromkeys(columns, Cell("refused", f"It has no default config: {first_line(error)}"))
        return {column: judge(folder, LAYOUTS[column]) for column in columns}


def summary(rows):
    lines = ["| layout | right | refused | wrong or crashed |", "| --- | --- | --- | --- |"]
    for column in next(iter(rows.values())):
        cells = [row[column] for row in rows.values()]
        counts = Counter(cell.verdict for cell in cells)
        right = f"{counts['right']} ({counts['right'] / len(cells):.0%})"
        if split := sum((cell.split or 0) >= REALLY_SPLIT for cell in cells):
            right += f"; {split} ({split / len(cells):.0%}) with {REALLY_SPLIT}% or more of their blocks' weights split"
        lines.append(f"| {column} | {right} | {counts['refused']} | {counts['WRONG'] + counts['CRASHED']} |")
    return lines


def page(rows):
    def notes(row):
        reasons = dict.fromkeys(re.split(r"(?<=[a-z)]\.) (?=[A-Z])", cell.note)[0] for cell in row.values())
        return re.sub(r"([\\`*_|<\[])", r"\\\1", " ".join(filter(None, reasons)))

    return [
        "# Model types",
        "",
        f"`make census` writes this page. It runs [`plait check`](checking.md) on the default config of all "
        f"{len(rows)} causal language model types of transformers {transformers.__version__}, with torch "
        f"{torch.__version__.partition('+')[0]} on two CPU ranks. Sizes that a default config leaves unset are filled "
        "in, encoders get `is_decoder`, and `layerdrop` and `rescale_every` are off. Your own config may give a "
        "different result, so check it too.",
        "",
        *summary(rows),
        "",
        "Weights that aren't split (sharded) are replicated on each tensor-parallel rank. A type that the check "
        "refuses because it can't be shrunk to a tiny model may still train under ZeRO, "
        "[without the fast paths](models.md#limits).",
        "",
        f"| type | {' | '.join(LAYOUTS)} | why |",
        "| --- " * (len(LAYOUTS) + 2) + "|",
        *(f"| `{name}` | {' | '.join(map(str, row.values()))} | {notes(row)} |" for name, row in rows.items()),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--only", choices=LAYOUTS, action="append", help="some of the layouts")
    parser.add_argument("--jobs", type=int, default=2, help="types at a time")
    arguments = parser.parse_args()
    types, columns = arguments.types or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), arguments.only or list(LAYOUTS)
    rows = {}
    with ProcessPoolExecutor(arguments.jobs, get_context("spawn")) as pool:
        for name, row in zip(types, pool.map(row_of, types, [columns] * len(types)), strict=True):
            rows[name] = row
            notes = " ".join(dict.fromkeys(cell.note for cell in row.values()))
            worst = max(cell.worst_error for cell in row.values())
            print(f"{name:28}", *(f"{cell!s:18}" for cell in row.values()), f"{worst:.0e}", notes, flush=True)
    print(*summary(rows), sep="\n")
    if not (arguments.types or arguments.only):
        PAGE.write_text("\n".join(page(rows)) + "\n")
    sys.exit(any(cell.verdict.isupper() for row in rows.values() for cell in row.values()))


if __name__ == "__main__":
    main()
