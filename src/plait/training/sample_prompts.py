"""`train.sample_prompts`: reads and checks them before any weights load, and completes them at each evaluation."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from plait import seeds
from plait.config.data_formats import file_format
from plait.config.recipe import Recipe
from plait.config.sample_prompts import is_prompt_file
from plait.data.columns import Columns
from plait.data.dataset import decode_completion
from plait.data.images.columns import NeedsProcessor, with_images, without_pictures
from plait.data.readers.files import DataFile, SourceRow, row_too_large
from plait.data.readers.json_rows import read_json_values
from plait.data.readers.source import Source
from plait.data.records import PromptCompletion, Record, make_records
from plait.engine.engine import Engine, generate_in_passing
from plait.engine.generation.params import ONLY_IN_SAMPLING, SamplingParams
from plait.errors import Refusal, list_some
from plait.limits import ROW_CHARACTERS, SAMPLE_PROMPTS
from plait.resolve.memory.workload import BatchStats
from plait.training.inputs import Inputs, make_model_ref
from plait.training.monitor.samples import PROMPT_NUMBER
from plait.training.objectives.base import Traits
from plait.training.rl.rollouts import with_columns
from plait.training.rl.sampler import NEW_TOKENS

log = logging.getLogger("plait")

KEY = "train.sample_prompts"


@dataclass(frozen=True)
class SamplePrompts:
    batch: dict[str, Any]
    """The prompts as `Inputs.encode_records` gives them."""
    rows: list[SourceRow]
    texts: list[str | None]
    """Each prompt as it was given, if that is one text."""
    options: dict[str, Any]
    """Those of `generate`."""
    seed: int
    positions: int | None
    """The length of the model's table of positions, if it has one."""

    @classmethod
    def read(cls, recipe: Recipe, inputs: Inputs, traits: Traits) -> "SamplePrompts | None":
        """Call this once `inputs` has read the data, which decides whether the run has chats and images."""
        if not recipe.train.sample_prompts:
            return None
        if not traits.reads_logits:
            raise Refusal(f"{KEY} needs a model that generates, but this run trains a classifier. Set {KEY}=null.")
        reader = _Reader(recipe, inputs)
        rows = list(islice(reader.rows(recipe.train.sample_prompts), SAMPLE_PROMPTS + 1))
        if rows[SAMPLE_PROMPTS:]:
            log.warning("%s: only the first %d prompts are completed.", KEY, SAMPLE_PROMPTS)
        rows = rows[:SAMPLE_PROMPTS]
        records, texts = zip(*map(reader.record, rows), strict=True)
        batch = inputs.encode_records([row.place for row in rows], records)
        prompts = cls(
            batch, rows, list(texts), _options(recipe, inputs, traits), recipe.train.seed, inputs.position_limit
        )
        prompts._check(make_model_ref(inputs.fitted(recipe.model)).build_on_meta())
        return prompts

    @property
    def stats(self) -> BatchStats:
        """The rows as they are once every completion has its full length."""
        options, prompts = self.options, self.batch["attention_mask"].sum(1).tolist()
        new = options.get("max_new_tokens")
        lengths = [length + new if new else options["max_length"] for length in prompts]
        lengths = [min(length, self.positions or length) for length in lengths]
        each = max(options.get("num_return_sequences") or 1, options.get("num_beams") or 1)
        return BatchStats.like(lengths, each * len(lengths), 1 - sum(prompts) / sum(lengths), each)

    def complete(self, engine: Engine) -> list[dict[str, Any]]:
        """Returns the lines for `samples.jsonl`. All ranks call it.

        A prompt draws the same noise each time, so its samples differ only by what the model has learnt.
        """
        batch = dict(self.batch)
        prompts, width = batch.pop("prompts"), batch["input_ids"].shape[1]
        own_seeds = [seeds.derive(self.seed, "sample prompt", number) for number in range(len(prompts))]
        generated = generate_in_passing(engine, batch, self.options, own_seeds)
        lines, each = [], len(generated.lengths) // len(prompts)
        for index, (row, length) in enumerate(
            zip(generated.sequences.tolist(), generated.lengths.tolist(), strict=True)
        ):
            prompt, ids = prompts[number := index // each], batch["input_ids"][number]
            ids = ids[batch["attention_mask"][number].bool()].tolist()
            line = {
                PROMPT_NUMBER: number,
                "prompt": self.texts[number] or prompt.text,
                "completion": decode_completion(
                    self.options["tokenizer"], prompt.text, ids, row[width : width + length]
                ),
                "completion_length": length,
            } | ({"images": [ref.name for ref in prompt.images]} if prompt.images else {})
            lines.append(with_columns(line, without_pictures(self.rows[number].fields)))
        return lines

    def _check(self, model: Any) -> None:
        try:
            params = SamplingParams(model, self.options, self.positions, torch.device("cpu"))
        except Refusal as refusal:
            raise Refusal(f"{KEY} can't be completed with the settings under generate. {refusal}") from None
        for row, length in zip(self.rows, self.batch["attention_mask"].sum(1).tolist(), strict=True):
            params.check_length(length, f"{row.place}: the prompt")


def _options(recipe: Recipe, inputs: Inputs, traits: Traits) -> dict[str, Any]:
    given = recipe.generate.model_dump()
    # An objective that samples does so without being told, so its recipe may have a temperature alone.
    samples = traits.samples_per_prompt and any(given.get(key) for key in ONLY_IN_SAMPLING)
    length = {} if given.get("max_new_tokens") or given.get("max_length") else {"max_new_tokens": NEW_TOKENS}
    return ({"do_sample": True} if samples else {}) | given | length | {"tokenizer": inputs.tokenizer}


class _Reader:
    """Makes a record of each prompt. A row has the columns that the recipe names for its data, or the usual ones."""

    def __init__(self, recipe: Recipe, inputs: Inputs) -> None:
        self._inputs, data = inputs, recipe.data
        named = [Columns.from_settings("prompts", source.columns, data.columns) for source in data.train]
        self._columns = [replace(own, keeps_parts=inputs.has_images) for own in (*named, Columns("prompts"))]

    def rows(self, entries: Sequence[Any]) -> Iterator[SourceRow]:
        for number, entry in enumerate(entries, 1):
            if not is_prompt_file(entry):
                yield _as_row(f"{KEY}, entry {number}", entry)
                continue
            rows = (row for row in self._rows_of(Path(entry)) if any(row.fields.values()))
            if (first := next(rows, None)) is None:
                raise Refusal(f"{KEY}={entry} holds no prompts. Write one on each line, or one in each row.")
            yield first
            yield from rows

    def record(self, row: SourceRow) -> tuple[Record, str | None]:
        """Returns the text too, if the prompt is one. In a run on chats that is a user's message."""
        columns = next((own for own in self._columns if _fits(own, row)), None)
        if columns is None:
            raise Refusal(
                f"{row.place}: the row has no `prompt`, `messages` or `instruction`, but "
                f"{list_some([repr(name)[:40] for name in row.fields])}. In YAML, a text with a colon needs quotes."
            )
        fields = columns.resolve(row)
        (record,) = make_records(fields, "prompts")
        text = record.prompt if isinstance(record, PromptCompletion) else None
        if text is not None and self._inputs.has_chats and fields.schema == ("prompt",):
            names = {**fields.names, "instruction": fields.names["prompt"]}
            (record,) = make_records(replace(fields, schema=("instruction",), names=names), "prompts")
        try:
            return with_images(fields, (record,), self._inputs.has_images)[0], text
        except NeedsProcessor:
            raise Refusal(
                f"{row.place}: the prompt has an image, but the data has none, so the run leaves the vision tower out. "
                "Drop the image, or try the trained model with `plait generate --image`."
            ) from None

    def _rows_of(self, path: Path) -> Iterator[SourceRow]:
        file, kind = DataFile(path, path.name), file_format(path.name)
        if not path.is_file():
            raise Refusal(f"{KEY} names the file {path}, which doesn't exist. Check the path.")
        if kind is None:
            raise Refusal(
                f"{KEY}={path} is no file of prompts. Save them as .txt, one on each line, or as JSONL or CSV."
            )
        if kind == "text":
            return _lines(file)
        if kind == "json" and _holds_texts(file):
            return (_as_row(f"{file.name}, entry {at}", own) for at, own in enumerate(read_json_values(file), 1))
        return Source(KEY, str(path)).rows(lambda names: any(own.is_usable(names) for own in self._columns))


def _fits(columns: Columns, row: SourceRow) -> bool:
    return columns.is_usable([name for name, value in row.fields.items() if value is not None])


def _as_row(place: str, entry: Any) -> SourceRow:
    fields = entry if isinstance(entry, dict) else {"messages" if isinstance(entry, list) else "prompt": entry}
    return SourceRow(place, fields, progress=0)


def _lines(file: DataFile) -> Iterator[SourceRow]:
    with file.open_text() as text:
        place = text.place(text.line)
        while line := text.readline(ROW_CHARACTERS + 1):
            if len(line) > ROW_CHARACTERS:
                raise row_too_large(place, "Write one prompt on each line.")
            yield _as_row(place, line.strip())
            place = text.place(text.line)


def _holds_texts(file: DataFile) -> bool:
    """Tells a list of strings from rows."""
    with file.open_text() as text:
        return re.match(r'[\s\[]*"', text.read(4096)) is not None
