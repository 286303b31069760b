"""Reads a recipe's data under `data.streaming`, where only the first rows of `data.train` are known beforehand."""

import logging
from copy import deepcopy
from functools import partial

import torch.distributed as dist

from plait.config.data_formats import Reading, RowKind
from plait.config.recipe import Recipe
from plait.data.dataset import Dataset
from plait.data.groups import GroupWorker
from plait.data.images.columns import NeedsProcessor
from plait.data.store import DataStats, TokenStore
from plait.data.streaming import opening
from plait.data.streaming.items import ItemStore
from plait.data.streaming.opening import Opened, Resumption
from plait.data.streaming.shards import open_shards
from plait.data.streaming.source import SourceConfig
from plait.data.streaming.stream import Facts, Stream
from plait.data.streaming.survey import Survey
from plait.distributed.sync import run_on_all, run_on_rank0, run_with_heartbeat
from plait.errors import Refusal
from plait.training.data_stats import log_data_stats
from plait.training.inputs import Inputs
from plait.training.sources import Use, sources_of

log = logging.getLogger("plait")


def inputs_for(recipe: Recipe, is_strict: bool = True, reads_images: bool = True) -> Inputs:
    return (StreamedInputs if recipe.data.streaming else Inputs)(recipe, is_strict, reads_images)


class StreamedInputs(Inputs):
    def stream(self, reading: Reading, resumption: Resumption | None = None) -> tuple[Stream, Dataset | None]:
        """Returns the stream to train on, and the rows to evaluate, which are stored as ever. All ranks call it."""
        if resumption.has_images if resumption else self._names_images:
            run_with_heartbeat("data", self.use_images)
        stores: dict[Use, list[TokenStore]] = self._open_stores(["eval"], reading) if self._data.eval else {}
        if resumption and self.has_images and not resumption.has_images:
            raise resumption.refusal("data.eval has images, but the run has begun on text alone")
        opened = run_with_heartbeat("data", lambda: None if dist.get_rank() else self._open(reading, resumption))
        if (facts := run_on_rank0("data", lambda: opened and Facts.of(opened))) is None:
            run_with_heartbeat("data", self.use_images)
            return self.stream(reading)
        stores["train"] = [ItemStore([], own.stats) for own in facts.surveys]
        first_rows = self._read("train", stores, reading, all(own.sample.is_whole for own in facts.surveys))
        run_on_all("data", partial(self._check_named_columns, facts.surveys, reading))
        self._take_samples(facts.surveys)
        report = partial(self._report, reading)
        stream = Stream(facts, opened, reading.reads, first_rows.loader, first_rows.keys, report)
        self.labels = stream.labels_per_epoch() if reading.reads == "unpaired" else self.labels
        return stream, self._read("eval", stores, reading) if "eval" in stores else None

    def sample(self, reads: RowKind, *options: bool) -> None:
        """Reads the rows that a run begins with, so that the layout is chosen for the same ones."""
        if self._names_images:
            self.use_images()
        while not (opened := self._open(Reading(reads, *options), None)):
            self.use_images()
        self._take_samples(opened.surveys)

    @property
    def _names_images(self) -> bool:
        """A stream's first rows may lack the images that later ones have."""
        return "images" in self._data.columns or any("images" in own.columns for own in self._data.train)

    def _open(self, reading: Reading, resumption: Resumption | None) -> Opened | None:
        """Returns `None` if a row has an image, so that all must begin again with the model's processor."""
        sources, seed = list[SourceConfig](), self._recipe.train.seed if self._data.shuffle else None
        named_sources = sources_of(self._data, "train")
        configs = [self._prepare_config(named, reading) for named, _ in named_sources]  # which may edit the template
        tokenizer = deepcopy(self.tokenizer)  # an objective's call would leave its truncation in the shared one
        for number, ((named, source), config) in enumerate(zip(named_sources, configs, strict=True)):
            worker = GroupWorker(config, tokenizer, self._processor_in_use, self._transforms.of(source))
            with source.tag_errors():
                shards = open_shards(source, config, self._data.shuffle)
            sources.append(SourceConfig(number, source, shards, worker, named.weight, seed, self._data.skip_bad_rows))
        if resumption:
            return opening.resume(sources, resumption)
        try:
            return opening.begin(sources)
        except NeedsProcessor as row:
            self._check_takes_images(row, configs[0].columns)
            return None

    def _take_samples(self, surveys: list[Survey]) -> None:
        self.samples = [own.sample for own in surveys]
        self.longest_row, self.longest_place = max((own.longest for own in surveys), key=lambda own: own[0])
        if not all(sample.is_whole for sample in self.samples) and self.longest_row < self.lengths.block_size:
            self.longest_row, self.longest_place = self.lengths.block_size, ""

    def _check_named_columns(self, surveys: list[Survey], reading: Reading) -> None:
        for (named, source), survey in zip(sources_of(self._data, "train"), surveys, strict=True):
            try:
                self._prepare_config(named, reading).columns.check_named(source.place, list(survey.stats.columns))
            except Refusal as refusal:
                if survey.sample.is_whole:
                    raise
                log.warning("%s That is judged by its first rows.", refusal)

    def _report(self, reading: Reading, totals: list[DataStats]) -> None:
        for (_, source), stats in zip(sources := sources_of(self._data, "train"), totals, strict=True):
            if stats.counts["rows"]:
                name = source.place if sources[1:] else source.key
                log_data_stats(f"{name}, as far as this job has read it", stats, reading, self.lengths)
