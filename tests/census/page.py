"""The census as a page of the docs."""

import re
from collections import Counter
from pathlib import Path

import torch
import transformers

from tests.census.cells import COLUMNS, CONTEXT, DASH, EXPERT, SHARDED
from tests.census.configs import AS_MIXTURES, COMPLETIONS, GROUPS, SHORTENED

PAGE = Path(__file__).parents[2] / "docs" / "model-types.md"
REALLY_SPLIT = 90
"""Percent of the blocks' weights."""

INTRODUCTION = """\
# Model types

`make census` writes this page. It takes the steps of [`plait check`](checking.md) on the default config of every causal
and image-text model type of transformers {transformers}, with torch {torch} on two CPU ranks. Image-text types train on
text in all columns but the last. Your own config may give a different result, so check it too.

| column | what must hold on the tiny model |
| --- | --- |
| ZeRO-3, tensor 2, pipeline 2 | two steps, a resume and an export give the numbers of one process in fp64 |
| expert 2 | the same, with the experts spread over both ranks. A dense type has a dash, and isn't counted |
| context 2 | the same, with each row's tokens spread over both ranks, and with MLPs and norms in tiles |
| bf16 | a step under ZeRO-3 errs [at most 3 times as much](checking.md#tolerances) as the stock model in bf16 |
| export | it has the source's class, keys and untrained tensors, and transformers reads the trained weights from it |
| adapter | after a step with LoRA under ZeRO-3, the exported adapter gives the expected loss in stock peft |
| QLoRA | the same in nf4, under ZeRO-3 and under tensor 2, where each rank has stock bitsandbytes' values |
| images | with a tower that trains, and rows with two pictures, one and none, a step under ZeRO-3 and one under \
pipeline 2 give the numbers of one process in fp64. A text model has a dash |

In bf16 every token goes to every expert, since rounding would change the routing. A cell is *unproven* where the stock
model gives nothing to compare with. The share that is *split* is that of the blocks' weights. The rest is replicated on
each tensor-parallel rank, or sharded by ZeRO-3 over the expert ranks. Under context parallel a type is *sharded* if
its blocks work only on a rank's own tokens, and *gathered* if some module in them needs whole rows, which saves little
there. A causal type that can't be shrunk to a tiny model may still train under ZeRO,
[without the fast paths](models.md#limits).

Sizes that a default config leaves unset are filled in, encoders get `is_decoder`, `layerdrop` and `rescale_every`
are off, and a tower's output is as wide as the language model. The default configs of these types lack more, or don't
run in stock transformers, and get the further settings in `tests/census/configs.py`: {completed}.
These get experts, which their default configs leave off: {mixtures}.
These get fewer layers of the same kinds, to save time: {shortened}.
"""


def summary(rows):
    lines = ["| column | right | refused | unproven | wrong or crashed |", "| --- " * 5 + "|"]
    for column in COLUMNS:
        if not (cells := [row[column] for row in rows.values() if row.get(column, DASH) != DASH]):
            continue
        counts = Counter(cell.verdict for cell in cells)
        right = f"{counts['right']} ({counts['right'] / len(cells):.0%})"
        if column == CONTEXT:
            sharded = sum(cell.split == SHARDED for cell in cells)
            right += f"; {sharded} ({sharded / len(cells):.0%}) {SHARDED}"
        elif column != EXPERT and (split := sum((cell.split or 0) >= REALLY_SPLIT for cell in cells)):
            right += f"; {split} ({split / len(cells):.0%}) with {REALLY_SPLIT}% or more of their blocks' weights split"
        failed = counts["WRONG"] + counts["CRASHED"]
        lines.append(f"| {column} | {right} | {counts['refused']} | {counts['unproven']} | {failed} |")
    return lines


def format_page(rows):
    lines = [
        INTRODUCTION.format(
            transformers=transformers.__version__,
            torch=torch.__version__.partition("+")[0],
            completed=", ".join(f"`{name}`" for name in COMPLETIONS),
            mixtures=", ".join(f"`{name}`" for name in AS_MIXTURES),
            shortened=", ".join(f"`{name}`" for name in SHORTENED),
        )
    ]
    for group, names in GROUPS.items():
        lines += [f"## The {len(names)} {group} types", "", *summary({name: rows[name] for name in names}), ""]
    lines += ["## Each type", "", f"| type | kind | {' | '.join(COLUMNS)} | why |", "| --- " * (len(COLUMNS) + 3) + "|"]
    return "\n".join([*lines, *format_rows(rows)]) + "\n"


def format_rows(rows):
    """A column that is new appears once all types have their cell."""
    lines, columns = [], [column for column in COLUMNS if all(column in row for row in rows.values())]
    for name, row in rows.items():
        kind = ", ".join(group for group, names in GROUPS.items() if name in names)
        cells = [row[column] for column in columns]
        lines.append(f"| `{name}` | {kind} | {' | '.join(map(str, cells))} | {_notes(cells)} |")
    return lines


def _notes(cells):
    reasons = dict.fromkeys(re.split(r"(?<=[a-z)`]\.) (?=[A-Z])", cell.note)[0] for cell in cells)
    return re.sub(r"([\\`*_|<\[])", r"\\\1", " ".join(filter(None, reasons)))
