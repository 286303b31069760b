"""A recipe's tokenizer and data, read and held against its model before any weights load."""

import json
import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from transformers import AddedToken

from plait.config.recipe import DataSection, DataSource, ModelSection, Recipe, TokenizerSection
from plait.config.user_code import code_files, load_function
from plait.data.cache import code_key, load_or_build, tokenizer_key
from plait.data.chats.template import DEFAULT_TEMPLATE, ChatTemplate, template_date
from plait.data.columns import Columns, RowKind
from plait.data.dataset import Dataset, DatasetPart
from plait.data.file_watcher import FileStamps, FileWatcher, string_literals
from plait.data.prepare import LengthLimits, LengthSample, PrepareConfig, prepare
from plait.data.readers.files import SourceRow, row_too_large
from plait.data.readers.source import Source
from plait.data.store import TokenStore, TokenStoreWriter
from plait.distributed.sync import run_on_all, run_with_heartbeat
from plait.errors import Refusal
from plait.limits import ROW_CHARACTERS
from plait.models.config import edit_tokenizer, open_tokenizer, tokenizer_of_adapter
from plait.models.positions import declared_positions, position_limit
from plait.models.source import ModelRef
from plait.models.structure import count_parameters, get_hidden_size, vocabulary_size
from plait.models.tiny import make_tiny_model
from plait.training.data_stats import check_usable, describe, remark_on_template
from plait.training.sources import Use, sources_of

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def tokenizer_of(recipe: Recipe, origin: ModelRef) -> Any | None:
    """That of `tokenizer.name`, or else of the adapter that is continued, or else of the model."""
    section = recipe.tokenizer
    if section.name:
        tokenizer = open_tokenizer(section.name, None, origin.trust_remote_code)
    else:
        tokenizer = _adapters_own(recipe) or origin.tokenizer()
    if section == TokenizerSection():
        return tokenizer
    if tokenizer is None:
        name = f"tokenizer.name={section.name}" if section.name else f"model.name={origin.name}"
        raise Refusal(f"{name} has no tokenizer files. Set tokenizer.name to a folder or hub name that has them.")
    edit_tokenizer(tokenizer, **section.model_dump(exclude={"name"}))
    for stop in ChatTemplate(tokenizer).stop_tokens if tokenizer.chat_template else ():
        if stop in section.add_tokens:
            tokenizer.add_tokens([AddedToken(stop, special=True, normalized=False)])  # so that decoding leaves it out
    return tokenizer


def config_for(recipe: Recipe, tokenizer: Any, model: Any) -> dict[str, Any]:
    """The settings of the model's config that follow the section."""
    section, base = recipe.tokenizer, recipe.model
    keys = list(_TOKEN_IDS) if section.name else ["eos_token_id"] if section.eos_token else []
    may_grow = bool(section.name or section.add_tokens or section.eos_token)
    if not section.name and _adapters_own(recipe):
        # It is often just the model's own, whose config may know better, as with several stop tokens.
        own = open_tokenizer(base.name, base.revision, base.trust_remote_code)
        keys += [key for key in _TOKEN_IDS if getattr(tokenizer, key) != getattr(own, key, None)]
        may_grow = may_grow or len(tokenizer) > len(own or ())
    edits = {key: getattr(tokenizer, key) for key in keys}
    if may_grow and len(tokenizer) > vocabulary_size(model):
        edits["vocab_size"] = len(tokenizer)
    return edits


def _adapters_own(recipe: Recipe) -> Any | None:
    lora = recipe.model.lora
    return tokenizer_of_adapter(lora.adapter if lora else None, recipe.model.trust_remote_code)


class Transform:
    def __init__(self, reference: str) -> None:
        self._reference, file = reference, Path(reference.rpartition(":")[0])
        variables = [
            (name, os.environ[name]) for name in string_literals(file) if name.isascii() and name in os.environ
        ]
        self.key = reference, code_key(code := code_files(file)), variables
        """All that is known before it runs. `watch` has the rest."""
        self.watch = FileWatcher(file, code)

    def __call__(self, row: SourceRow) -> dict[str, Any] | None:
        with self.watch.on():
            function = self._function
            try:
                fields = function(dict(row.fields))
            except Refusal as error:
                raise Refusal(f"{error}\nThe row is from {row.place}.") from None
        if not isinstance(fields, Mapping | None):
            raise Refusal(
                f"{row.place}: data.transform returned a {type(fields).__name__}. Return a dict, or None to drop."
            )
        if fields is None:
            return None
        if sum(len(value) for value in fields.values() if isinstance(value, str | list)) > ROW_CHARACTERS:
            raise row_too_large(row.place, "data.transform has made it so.")
        return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in fields.items()}

    @cached_property
    def _function(self) -> Callable[..., Any]:
        return load_function("data.transform", self._reference)


log = logging.getLogger("plait")

_READINGS = 2


def make_model_ref(model: ModelSection) -> ModelRef:
    return ModelRef(**model.model_dump(exclude={"freeze", "lora", "plan"}))


class Inputs:
    def __init__(self, recipe: Recipe, is_strict: bool = True) -> None:
        """Unless it `is_strict`, rows that can't be trained on are only remarked on."""
        self._data, self._is_strict, self._has_chats = recipe.data, is_strict, False
        self.columns: dict[str, None] = {}
        """Those of the prompts that have been read."""
        self.samples: list[LengthSample] = []
        """One for each source of data.train that has been read."""
        self.longest_row = 0
        """That data.train has or may have, beyond `samples`."""
        self._origin = make_model_ref(recipe.model)
        self.tokenizer: Any = tokenizer_of(recipe, self._origin)
        self.tokenizer_to_keep = self.tokenizer if recipe.tokenizer != TokenizerSection() else None
        """For the engine, unless the model's own is right as it is."""
        self.date = template_date(self.tokenizer, recipe.data.date)
        model = self._origin.build_on_meta()
        self.config = json.loads(model.config.to_json_string(use_diff=False))
        self._config_edits = config_for(recipe, self.tokenizer, model)
        self.vocabulary = self._config_edits.get("vocab_size", vocabulary_size(model))
        self.hidden_size = get_hidden_size(model)
        self.parameters = count_parameters(model)
        limit = position_limit(model, make_tiny_model(model))
        wanted = recipe.data.max_length
        if wanted and limit and wanted > limit:
            raise Refusal(
                f"data.max_length={wanted} is beyond the model's table of {limit} positions. Set "
                f"data.max_length={limit}, or lengthen the table with model.config.max_position_embeddings={wanted}."
            )
        self.lengths = LengthLimits(wanted, limit or declared_positions(model.config), recipe.data.overlong)
        self.max_length = self.lengths.max_length

    def fitted(self, model: ModelSection) -> ModelSection:
        """The recipe's model, or the one that it was trained from, with the tokenizer's size and special tokens."""
        origin, edits = make_model_ref(model), dict(self._config_edits)
        if origin == self._origin and not edits:
            return model
        stock = origin.build_on_meta()
        if vocabulary_size(stock) < self.vocabulary:
            edits["vocab_size"] = self.vocabulary
        own = stock.config.get_text_config(decoder=True)
        edits = {key: value for key, value in edits.items() if hasattr(own, key)}
        if edits and own is not stock.config:
            edits = {"text_config": model.config.get("text_config", {}) | edits}
        return model.model_copy(update={"config": model.config | edits})

    def use_chats(self) -> None:
        """The model is to keep the template, and to stop at the end of a turn."""
        if not self._has_chats:
            remark_on_template(self.tokenizer)
        self._has_chats = True
        self.tokenizer.chat_template = self.tokenizer.chat_template or DEFAULT_TEMPLATE
        self.tokenizer_to_keep = self.tokenizer

    def rows(self, reads: RowKind, adds_eos: bool) -> tuple[Dataset, Dataset | None]:
        """Those to train on, and those to evaluate. All ranks call it."""
        rows = self._read("train", reads, adds_eos)
        held_out = None
        if isinstance(share := self._data.eval, float):
            rows, held_out = rows.split(share)
            if not len(held_out):
                raise Refusal(f"data.eval={share} would leave no row to train on. Give more rows, or a file for it.")
            log.info("data.eval: %s of them, held out.", f"{len(held_out):,}")
        if rows.samples_per_epoch != rows.sizes:
            log.info(
                "An epoch draws %s rows from these sources.",
                " and ".join(f"{count:,}" for count in rows.samples_per_epoch),
            )
        return rows, self._read("eval", reads, adds_eos) if share and held_out is None else held_out

    def sample(self, reads: RowKind, adds_eos: bool) -> None:
        """Only as much of data.train as `samples` need, and only from files here."""
        samples = []
        for named, source in sources_of(self._data, "train"):
            source.check()
            if not Path(source.path).is_absolute():
                raise Refusal(f"{source.key}={source.path} would have to be downloaded.")
            rules = self._rules(named, reads, adds_eos)
            samples.append(LengthSample.from_source(source, rules, self.tokenizer, self._transform))
        self.samples = samples
        self.longest_row = 0 if all(sample.is_whole for sample in samples) else self.lengths.block_size

    def eval_rows(self, reads: RowKind, adds_eos: bool) -> Dataset:
        is_held_out = isinstance(self._data.eval, float)
        rows = self.rows(reads, adds_eos)[1] if is_held_out else self._read("eval", reads, adds_eos)
        assert rows is not None
        return rows

    def _read(self, use: Use, reads: RowKind, adds_eos: bool) -> Dataset:
        parts, sources = [], sources_of(self._data, use)
        for named, source in sources:
            store = self._store(source, self._rules(named, reads, adds_eos))
            run_on_all("data", partial(check_usable, source.place, store.summary, reads, self.lengths, self._is_strict))
            describe(source.place if sources[1:] else source.key, store.summary, reads, self.lengths)
            parts.append(DatasetPart(store, named.weight if use == "train" else None))
        rows = Dataset(parts, reads)
        summary = rows.summary
        if use == "train":
            self.samples = [LengthSample.from_store(part.store, 1 + (reads == "pairs")) for part in parts]
            self.longest_row = max(map(int, summary.lengths), default=0)
        if summary.counts["plain"] and self.tokenizer.chat_template:
            log.info("Plain prompts get no chat template. For that, name them as data.columns.instruction.")
        if summary.counts["chats"]:
            self.use_chats()
        self.columns |= dict.fromkeys(summary.columns)
        return rows

    def _rules(self, named: DataSource, reads: RowKind, adds_eos: bool) -> PrepareConfig:
        columns = Columns.from_settings(reads, named.columns, self._data.columns)
        return PrepareConfig(columns, adds_eos, self.vocabulary, self.lengths, self.date)

    def _store(self, source: Source, rules: PrepareConfig) -> TokenStore:
        # The first of each machine goes ahead, so that the others find the store, and a download happens once.
        is_first = os.environ.get("LOCAL_RANK", "0") == "0"
        ahead = run_with_heartbeat("data", lambda: self._cached(source, rules) if is_first else None)
        return run_with_heartbeat("data", lambda: self._cached(source, rules) if ahead is None else ahead)

    def _cached(self, source: Source, rules: PrepareConfig) -> TokenStore:
        for _ in range(_READINGS):
            with source.tag_errors(), suppress(_Changed):
                fill = partial(self._fill, source, rules, source.stamps())
                transform = self._transform and self._transform.key
                return load_or_build(source.name, (source.fingerprint(), rules, self._tokenizer_key, transform), fill)
            log.info("%s has changed while it was read.", source.place)
            self._transform = _transform_of(self._data)  # it may have kept state
        raise Refusal(f"{source.place} keeps changing while it is read. Wait until it is written, or train on a copy.")

    def _fill(
        self, source: Source, rules: PrepareConfig, stamps: FileStamps, writer: TokenStoreWriter, unfinished: Path
    ) -> None:
        prepare(source, rules, self.tokenizer, self._transform, writer, unfinished)
        if source.stamps() != stamps:  # the key is that of other rows
            raise _Changed
        writer.watched = self._transform.watch.stamps if self._transform else {}

    @cached_property
    def _tokenizer_key(self) -> str | None:
        """The default template, which may be put in later, renders as none does."""
        return tokenizer_key(self.tokenizer)

    @cached_property
    def _transform(self) -> Transform | None:
        return _transform_of(self._data)


class _Changed(Refusal):
    pass


def _transform_of(data: DataSection) -> Transform | None:
    return Transform(data.transform) if data.transform else None
