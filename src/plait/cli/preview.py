"""`plait preview` shows rows as the model will see them, and the spread of their lengths."""

import json
from collections.abc import Iterable, Iterator
from itertools import accumulate, groupby
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from plait.data.batch import NO_TARGET
from plait.data.dataset import Dataset
from plait.data.images.tokens import PlacedImage
from plait.data.store import DataStats
from plait.errors import printable
from plait.training.data_stats import format_count

_BARS, _LONGEST_BAR = 10, 40


def print_as_json(rows: Dataset, count: int) -> None:
    for item, _, (ids, labels), images in _named_rows(rows, range(min(count, len(rows)))):
        line = {"input_ids": ids.tolist(), "labels": labels.tolist()}
        line |= {"label": rows.label(item)} if rows.reads == "unpaired" else {}
        described = [
            {"name": own.ref.name, "size": own.ref.size(), "start": own.start, "stop": own.stop, "tokens": own.tokens}
            for own in images
        ]
        print(json.dumps(line | {"images": described} if images else line))


def print_preview(rows: Dataset, count: int, tokenizer: Any | None, is_whole: bool = True) -> None:
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    brackets = ("", "") if console.color_system and not console.no_color else ("«", "»")
    console.print(Text.assemble("Targets look ", (f"{brackets[0]}like this{brackets[1]}", "green"), ".\n"))
    starts = zip(accumulate([0, *rows.sizes]), rows.sizes, strict=False)
    items = (item for first, size in starts for item in range(first, first + min(count, size)))
    for _, name, (ids, labels), images in _named_rows(rows, items):
        is_target = (labels != NO_TARGET) & (np.arange(len(ids)) > 0)
        counted = f", {format_count(len(images), 'images')}" if images else ""
        console.print(f"{name}: {len(ids):,} tokens, {is_target.sum():,} targets{counted}", style="bold")
        text, start = Text(), 0
        for image in [*images, None]:
            own = slice(start, image.start if image else None)
            for run, is_target_run in _decode_runs(*_as_shown(ids[own], labels[own], is_target[own]), tokenizer):
                text.append(
                    printable(run.join(brackets) if is_target_run else run), "green" if is_target_run else "dim"
                )
            if image:
                text.append(printable(_describe(image)), "cyan")
                start = image.stop
        console.print(text, end="\n\n")
    for line in _histogram(rows.summary):
        console.print(line)
    if not is_whole:
        first = "row" if len(rows) == 1 else format_count(len(rows), "rows")
        console.print(f"These figures are of the first {first} only. --all counts every row.")


def _named_rows(rows: Dataset, items: Iterable[int]) -> Iterator[tuple[int, str, np.ndarray, list[PlacedImage]]]:
    for item in items:
        sides = [", chosen", ", rejected"] if rows.reads == "pairs" else [""]
        if rows.reads == "unpaired":
            sides = [", desirable" if rows.label(item) else ", undesirable"]
        for side, row, images in zip(sides, rows.rows(item), rows.images(item), strict=True):
            yield item, f"Row {item + 1}{side}", row, images


def _describe(image: PlacedImage) -> str:
    (width, height), marks = image.ref.size(), image.stop - image.start - image.tokens
    around = f" and {format_count(marks, 'marks')}" if marks else ""
    return f"[{image.ref.name}, {width}x{height}: {format_count(image.tokens, 'image tokens')}{around}]"


def _as_shown(ids: np.ndarray, labels: np.ndarray, is_target: np.ndarray) -> tuple[list[int], list[bool]]:
    """A target that isn't the row's own next token, such as a stop token that history lacks, comes before that one."""
    (others,) = np.nonzero(is_target & (labels != ids))
    marked = np.insert(is_target & (labels == ids), others, True)
    return np.insert(ids, others, labels[others]).tolist(), marked.tolist()


def _decode_runs(ids: list[int], is_target: list[bool], tokenizer: Any | None) -> Iterator[tuple[str, bool]]:
    """Each run is decoded after those before it, since a tokenizer may drop the space that a text begins with."""
    end, done = 0, ""
    for is_target_run, run in groupby(is_target):
        end += len(list(run))
        text = tokenizer.decode(ids[:end]) if tokenizer else " ".join(map(str, ids[:end]))
        text = text.rstrip("\ufffd") if end < len(ids) else text  # a character may go on in the next run
        yield text[len(done) :], is_target_run
        done = text


def _histogram(summary: DataStats) -> Iterator[str]:
    lengths, counts = np.array(sorted((int(length), count) for length, count in summary.lengths.items())).T
    width = -(-(lengths[-1] - lengths[0] + 1) // _BARS)
    heights = np.bincount((lengths - lengths[0]) // width, counts).astype(int)
    yield f"{'tokens':>15}  rows"
    for number, height in enumerate(heights):
        low = lengths[0] + number * width
        bar = "#" * -(-height * _LONGEST_BAR // heights.max())
        yield f"{f'{low}-{min(low + width - 1, lengths[-1])}':>15}  {bar} {height:,}"
    yield f"\n{summary.counts['overlong']:,} too long, {summary.counts['idle']:,} without targets"
