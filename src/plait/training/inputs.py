"""Reads a recipe's tokenizer and data, and checks them against its model before any weights load."""

import inspect
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import Tensor

from plait.config.data_formats import Reading
from plait.config.recipe import DataSource, ModelSection, Recipe, RewardedSection, TokenizerSection
from plait.data.batch_keys import keys_of_columns
from plait.data.cache import tokenizer_key
from plait.data.chats.messages import make_message
from plait.data.chats.template import default_template, follow_processor, follows_processor, template_date
from plait.data.columns import Columns, RowKind
from plait.data.dataset import Dataset, DatasetPart, Prompt, pad_left
from plait.data.group_tokenizer import PrepareConfig
from plait.data.groups import GroupWorker
from plait.data.images.columns import NeedsProcessor, mark_prompt
from plait.data.images.loading import ImageLoader
from plait.data.images.pictures import ImageRef
from plait.data.images.processor import Processor
from plait.data.images.rows import IMAGE_INPUTS
from plait.data.images.tokens import count_tokens
from plait.data.job_stores import NEEDS_PROCESSOR, JobStores
from plait.data.length_fitter import LengthLimits
from plait.data.length_sample import LengthSample
from plait.data.prepare import tokenize_beginning
from plait.data.readers.source import Source
from plait.data.records import Chat, PromptCompletion, Record, images_of
from plait.data.store import TokenStore
from plait.data.tokenization import RecordTokenizer
from plait.data.transform import Transforms
from plait.data.unused_columns import ignore_setting
from plait.distributed.sync import run_on_all, run_with_heartbeat
from plait.errors import Refusal, Undecided
from plait.models.positions import declared_positions, position_limit
from plait.models.ref import ModelRef
from plait.models.structure import count_parameters, get_hidden_size, vocabulary_size
from plait.models.tiny import make_tiny_model
from plait.models.vision import image_token_id
from plait.models.wrappers import text_model
from plait.training.data_stats import check_usable, log_data_stats, log_default_template
from plait.training.rl.tools import Toolbox, ToolSettings, ToolUse
from plait.training.sources import Use, sources_of
from plait.training.tokenizer import (
    config_edits_for,
    open_named_template,
    open_recipe_tokenizer,
    use_template_for_images,
)

log = logging.getLogger("plait")


def make_model_ref(model: ModelSection) -> ModelRef:
    return ModelRef(**model.model_dump(include={"name", "revision", "trust_remote_code", "config", "pretrained"}))


class Inputs:
    """A recipe's tokenizer, the facts about its model that the data must fit, and the methods that read the data."""

    def __init__(self, recipe: Recipe, is_strict: bool = True, reads_images: bool = True) -> None:
        """Without `is_strict`, data that has no targets is accepted, so that it can be previewed.

        Without `reads_images`, a row with an image is refused as it is for a model that takes none.
        """
        self._reads_images = reads_images
        self._recipe, self._data, self._is_strict, self.has_chats = recipe, recipe.data, is_strict, False
        self.columns: dict[str, None] = {}
        """The columns of the rows that have been read, as an ordered set."""
        self.samples: list[LengthSample] = []
        """A sample of row lengths for each source of `data.train` that has been read."""
        self.has_images = False
        """Whether a row that has been read has an image. Only then do the run's models keep their vision towers."""
        self.longest_row = 0
        """The longest row that `data.train` has or may have, beyond `samples`."""
        self.longest_place = ""
        """Its file and line, once all rows have been read."""
        self.labels = (0, 0)
        """How many desirable and undesirable rows an epoch has, once unpaired rows of `data.train` have been read."""
        self._toolbox: Toolbox | None = None
        self._transforms = Transforms()
        self._stores = JobStores(lambda row, worker: self._check_takes_images(row, worker.config.columns))
        self._model_ref = make_model_ref(recipe.model)
        self.named_template = open_named_template(recipe)
        self.tokenizer: Any = open_recipe_tokenizer(recipe, self._model_ref, self.named_template)
        self.tokenizer_to_keep = self.tokenizer if recipe.tokenizer != TokenizerSection() else None
        """The tokenizer that the engine should export, or `None` if the model's own is right as it is."""
        self.date = template_date(self.tokenizer, recipe.data.date)
        model = text_model(self._model_ref.build_on_meta())
        self.config = json.loads(model.config.to_json_string(use_diff=False))
        self._config_edits = config_edits_for(recipe, self.tokenizer, model, self.named_template)
        self.vocabulary = self._config_edits.get("vocab_size", vocabulary_size(model))
        self._image_token = image_token_id(model.config)
        self._model_inputs = list(inspect.signature(model.forward).parameters)
        self.hidden_size = get_hidden_size(model)
        self.parameters = count_parameters(model)
        self.position_limit = limit = position_limit(model, make_tiny_model(model))
        wanted = recipe.data.max_length
        if wanted and limit and wanted > limit:
            raise Refusal(
                f"data.max_length={wanted} is beyond the model's table of {limit} positions. Set "
                f"data.max_length={limit}, or lengthen the table with model.config.max_position_embeddings={wanted}."
            )
        positions = limit or declared_positions(model.config)
        if wanted and positions and wanted > positions:
            log.warning(
                "data.max_length=%d is beyond the %d positions that the model was made for, so it may do badly on "
                "longer rows at first. model.config.rope_parameters can scale rotary positions.",
                *(wanted, positions),
            )
        self.lengths = LengthLimits(wanted, positions, recipe.data.overlong, recipe.data.min_length or 0)
        self.max_length = self.lengths.max_length

    def fitted(self, model: ModelSection) -> ModelSection:
        """Returns a model's section, with the config changed to the tokenizer's size and special tokens."""
        model_ref, edits = make_model_ref(model), dict(self._config_edits)
        if model_ref == self._model_ref and not edits:
            return model
        hf_model = model_ref.build_on_meta()
        if vocabulary_size(hf_model) < self.vocabulary:
            edits["vocab_size"] = self.vocabulary
        text_config = hf_model.config.get_text_config(decoder=True)
        edits = {key: value for key, value in edits.items() if hasattr(text_config, key)}
        if edits and text_config is not hf_model.config:
            edits = {"text_config": model.config.get("text_config", {}) | edits}
        return model.model_copy(update={"config": model.config | edits})

    def use_chats(self) -> None:
        """Notes that the data has chats, so the export keeps the template and stops at the end of a turn."""
        if not self.has_chats:
            log_default_template(self.tokenizer)
        self.has_chats = True
        placeholder = self.processor.placeholder if self.has_images else None
        self.tokenizer.chat_template = self.tokenizer.chat_template or default_template(placeholder)
        self.tokenizer_to_keep = self.tokenizer

    def use_tools(self, keywords: Mapping[str, Any]) -> ToolUse | None:
        """Opens the tools that these keywords of `setup.rollouts` name, and fits the chat template to them."""
        if not (settings := ToolSettings.of(keywords)).has_tools:
            return None
        if self._toolbox is None or self._toolbox.settings != settings:
            self._toolbox = Toolbox(settings)
        encoder = RecordTokenizer(
            self.tokenizer, self.vocabulary, True, self.date, self._processor_in_use, self._image_token
        )
        if (tools := ToolUse(self._toolbox, encoder)).is_plain:
            log.info("The chat template knows no tools, so it gets plait's plain way to write them.")
            vars(self).pop("_tokenizer_key", None)
        return tools

    def _recipe_tools(self) -> list[dict[str, Any]] | None:
        """Returns the schemas for the prompts, so that their lengths count, and so that bad tools are refused early."""
        settings, name = self._recipe.objective_settings, self._recipe.train.objective
        if not (isinstance(settings, RewardedSection) and (tools := self.use_tools(settings.tool_keywords))):
            return None
        if not (settings.reward or tools.toolbox.reward):
            raise Refusal(f"{name}.reward is required, since the environment has no get_reward(). Give one of them.")
        return tools.toolbox.schemas

    @cached_property
    def processor(self) -> Processor:
        """The model's processor. A model that can't be given images is refused."""
        text_model(self._model_ref.build_on_meta(), images=True)
        lora, name = self._recipe.model.lora, self._recipe.tokenizer.name
        return Processor.open(
            self._model_ref, self.tokenizer, self._data.image_processor, lora.adapter if lora else None, name
        )

    def use_images(self) -> None:
        """Notes that the data has images. All its rows are then tokenized as the model's processor would."""
        if self.has_images:
            return
        use_template_for_images(self.tokenizer, self._recipe.tokenizer, self.named_template, self.processor)
        self.date = template_date(self.tokenizer, self._data.date)
        follow_processor(self.tokenizer, self.processor.adds_special_tokens)
        self.has_images = True
        self._transforms = Transforms()  # it may have kept state
        vars(self).pop("_tokenizer_key", None)

    def largest_images(self) -> Mapping[str, Tensor] | None:
        """Returns the image inputs of the known row with the most image tokens."""
        images = max((sample.largest for sample in self.samples), key=count_tokens, default=())
        return self.processor.inputs([image.ref.open() for image in images]) if images else None

    def encode_prompts(self, prompts: Sequence[str], as_chat: bool, images: Sequence[ImageRef] = ()) -> dict[str, Any]:
        """Returns a batch as that of a source of prompts, with the `images` at each prompt's tags or before it."""
        if images:
            self.use_images()
        if as_chat:
            self.use_chats()
        refs, places = tuple(images), [f"Prompt {number}" for number in range(len(prompts))]
        records = [
            Chat([make_message("user", text)], None, images=refs) if as_chat else PromptCompletion(text, None, refs)
            for text in (mark_prompt(place, prompt, len(refs)) for place, prompt in zip(places, prompts, strict=True))
        ]
        return self.encode_records(places, records)

    def encode_records(self, places: Sequence[str], records: Sequence[Record]) -> dict[str, Any]:
        """Returns a batch as that of a source of prompts."""
        encode = RecordTokenizer(
            self.tokenizer, self.vocabulary, True, self.date, self._processor_in_use, self._image_token
        )
        encoded = list(encode(list(zip(places, records, strict=True))))
        prompts = [
            Prompt(place, own.text, {}, None, images_of(record))
            for place, own, record in zip(places, encoded, records, strict=True)
        ]
        batch = pad_left([own.row[0].tolist() for own in encoded]) | {"prompts": prompts}
        if any(own.images for own in prompts):
            batch[IMAGE_INPUTS] = [self._loader.row(own.images, own.place) if own.images else None for own in prompts]
        return batch

    def rows(self, reads: RowKind, *options: bool) -> tuple[Dataset, Dataset | None]:
        """Returns the rows to train on, and those to evaluate. All ranks call it, with the fields of a `Reading`."""
        share, reading = self._data.eval, self._reading(reads, *options)
        has_eval_sources = share and not isinstance(share, float)
        stores = self._open_stores(["train", "eval"] if has_eval_sources else ["train"], reading)
        rows, held_out = self._read("train", stores, reading), None
        if self._data.deduplicate:
            if rows.summary.counts["joined"]:
                log.warning("data.deduplicate compares whole blocks. To compare each text, set data.join_texts=false.")
            count, rows = len(rows), rows.without_repeats()
            log.info("data.deduplicate: %s rows repeat earlier ones, and are left out.", f"{count - len(rows):,}")
        if isinstance(share, float):
            rows, held_out = rows.split(share)
            if not len(held_out):
                raise Refusal(f"data.eval={share} would leave no row to train on. Give more rows, or a file for it.")
            log.info("data.eval: %s of them, held out.", f"{len(held_out):,}")
        self.longest_row, self.longest_place = rows.longest_row()
        self.labels = rows.labels_per_epoch() if reads == "unpaired" else self.labels
        if rows.samples_per_epoch != rows.sizes:
            log.info(
                "An epoch draws %s rows from these sources.",
                " and ".join(f"{count:,}" for count in rows.samples_per_epoch),
            )
        return rows, self._read("eval", stores, reading) if "eval" in stores else held_out

    def sample(self, reads: RowKind, *options: bool) -> None:
        """Reads only as much of `data.train` as `samples` needs, and only from local files."""
        samples = []
        for named, source in sources_of(self._data, "train"):
            source.check()
            if not Path(source.path).is_absolute():
                raise Refusal(f"{source.key}={source.path} would have to be downloaded.")
            config = self._prepare_config(named, self._reading(reads, *options))
            try:
                samples.append(LengthSample.from_source(source, self._worker(source, config)))
            except NeedsProcessor as row:
                self._check_takes_images(row, config.columns)
                self.use_images()
                self.sample(reads, *options)
                return
        self.samples = samples
        self.longest_row = 0 if all(sample.is_whole for sample in samples) else self.lengths.block_size

    def first_rows(self, count: int, reads: RowKind, *options: bool) -> tuple[Dataset, bool]:
        """Reads `data.train` only until each source has given `count` rows. Also returns whether that was all of it."""
        reading, stores, is_whole = self._reading(reads, *options), [], True
        wanted = count * (1 + (reads == "pairs"))
        for named, source in sources_of(self._data, "train"):
            worker = self._worker(source, self._prepare_config(named, reading))
            try:
                store, has_ended = tokenize_beginning(source, worker, wanted)
            except NeedsProcessor as row:
                with source.tag_errors():
                    self._check_takes_images(row, worker.config.columns)
                self.use_images()
                return self.first_rows(count, reads, *options)
            stores.append(store)
            is_whole &= has_ended
        return self._read("train", {"train": stores}, reading, is_whole), is_whole

    def eval_rows(self, reads: RowKind, *options: bool) -> Dataset:
        reading = self._reading(reads, *options)
        if not isinstance(self._data.eval, float):
            return self._read("eval", self._open_stores(["eval"], reading), reading)
        rows = self.rows(*reading)[1]
        assert rows is not None
        return rows

    def _reading(self, reads: RowKind, *options: bool) -> Reading:
        """A run from before images also leaves out the columns that it always has, which keeps its blocks of text."""
        reading = Reading(reads, *options)
        return reading if self._reads_images else reading._replace(keeps_columns=False)

    def _open_stores(self, uses: Sequence[Use], reading: Reading) -> dict[Use, list[TokenStore]]:
        """One image in any source changes the template for all of them, so it begins again when it finds the first."""
        stores: dict[Use, list[TokenStore]] = {use: [] for use in uses}
        self._stores.start_over()
        for use in uses:
            for named, source in sources_of(self._data, use):
                worker = self._worker(source, self._prepare_config(named, reading))
                store = self._stores.open(source, worker, [self._tokenizer_key, self._reads_images])
                if store.summary.counts[NEEDS_PROCESSOR]:
                    run_with_heartbeat("data", self.use_images)
                    return self._open_stores(uses, reading)
                stores[use].append(store)
        return stores

    def _read(
        self, use: Use, stores: Mapping[Use, list[TokenStore]], reading: Reading, is_whole: bool = True
    ) -> Dataset:
        parts, sources, reads = [], sources_of(self._data, use), reading.reads
        for (named, source), store in zip(sources, stores[use], strict=True):
            run_on_all("data", partial(check_usable, source.place, store.summary, reads, self.lengths, self._is_strict))
            name = (source.place if sources[1:] else source.key) + ("" if is_whole else ", at its start")
            log_data_stats(name, store.summary, reading, self.lengths)
            parts.append(DatasetPart(store, named.weight if use == "train" else None))
        names = (name for own in stores.values() for store in own for name in store.summary.columns)
        keys = keys_of_columns(names, reads, self._model_inputs) if reading.keeps_columns else None
        rows = Dataset(parts, reads, self._loader if self.has_images else None, keys)
        summary = rows.summary
        if use == "train":
            self.samples = [LengthSample.from_store(part.store, 1 + (reads == "pairs")) for part in parts]
        if summary.counts["plain"] and self.tokenizer.chat_template:
            log.info("Plain prompts get no chat template. For that, name them as data.columns.instruction.")
        for name in summary.unused_columns:
            if keys and keys.get(name, name) != name:
                log.info("A batch's `%s` is plait's own, so the objective gets that column as `%s`.", name, keys[name])
        if summary.counts["chats"]:
            self.use_chats()
        self.columns |= dict.fromkeys(summary.columns)
        return rows

    def _prepare_config(self, named: DataSource, reading: Reading) -> PrepareConfig:
        reads, adds_eos, keeps_columns, joins = reading
        columns = Columns.from_settings(reads, named.columns, self._data.columns)
        columns = replace(columns, keeps_parts=follows_processor(self.tokenizer), are_kept=keeps_columns)
        joins, splits = joins and self._data.join_texts, self._data.join_texts or self._data.split_texts
        config = PrepareConfig(
            columns, adds_eos, self.vocabulary, self.lengths, self.date, self._image_token, joins, self._recipe_tools()
        )
        return replace(config, targets=self._data.targets, splits_documents=splits)

    def _worker(self, source: Source, config: PrepareConfig) -> GroupWorker:
        return GroupWorker(config, self.tokenizer, self._processor_in_use, self._transforms.of(source))

    def _check_takes_images(self, row: NeedsProcessor, columns: Columns) -> None:
        place, column = row.args
        try:
            if not self._reads_images:
                raise Refusal("The run has begun on text alone.")
            _ = self.processor
        except Refusal as refusal:
            remedy = f"To train without the images, set {ignore_setting(columns, [column])}"
            raise Undecided(f"{place}: the row has an image. {refusal}\n{remedy}", {"ignore": [column]}) from None

    @property
    def _processor_in_use(self) -> Processor | None:
        return self.processor if self.has_images else None

    @cached_property
    def _loader(self) -> ImageLoader:
        return ImageLoader(self.processor)

    @cached_property
    def _tokenizer_key(self) -> str | None:
        """This is computed once, since the default template, which may be set later, renders as no template does."""
        return tokenizer_key(self.tokenizer)
