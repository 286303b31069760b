"""A recipe's data, read and held against its model before any weights load."""

import json
import logging
from pathlib import Path

import numpy as np

from plait.data.dataset import Dataset
from plait.data.preferences import read_preferences
from plait.data.prompts import Prompts
from plait.errors import Refusal
from plait.models.positions import declared_positions, position_limit
from plait.models.source import Origin
from plait.models.tree import hidden_width, vocabulary_size
from plait.models.twin import make_twin
from plait.training.objectives.objective import Reads
from plait.training.recipe import ModelSection, Recipe

log = logging.getLogger("plait")

_LONGEST_DEFAULT = 4096


def origin_of(model: ModelSection) -> Origin:
    return Origin(**model.model_dump(exclude={"freeze", "lora", "plan"}))


class Inputs:
    def __init__(self, recipe: Recipe) -> None:
        origin = origin_of(recipe.model)
        model = origin.skeleton()
        self.config = json.loads(model.config.to_json_string(use_diff=False))
        self._data = recipe.data
        self.columns: dict[str, None] = {}
        """Those of the prompts that have been read."""
        self.tokenizer, self.hidden_size = origin.tokenizer(), hidden_width(model)
        self._vocabulary = vocabulary_size(model)
        limit = position_limit(model, make_twin(model))
        wanted = recipe.data.max_length
        if wanted and limit and wanted > limit:
            raise Refusal(
                f"data.max_length={wanted} is beyond the model's table of {limit} positions. Set "
                f"data.max_length={limit}, or lengthen the table with model.config.max_position_embeddings={wanted}."
            )
        self.max_length = wanted or min(limit or declared_positions(model.config) or _LONGEST_DEFAULT, _LONGEST_DEFAULT)

    def read(self, part: str, reads: Reads, adds_eos: bool) -> Dataset:
        """The rows of `data.train` or `data.eval`."""
        key, path, overlong = f"data.{part}", Path(getattr(self._data, part)), self._data.overlong
        limits = self._vocabulary, self.max_length, overlong
        if reads in ("examples", "prompts"):
            dataset = (Prompts if reads == "prompts" else Dataset).read(key, path, self.tokenizer, *limits)
        else:
            dataset = Dataset.of(f"{key}={path}", read_preferences(path, self.tokenizer, adds_eos), *limits)
        if isinstance(dataset, Prompts):
            self.columns |= dict.fromkeys(dataset.prompts[0].columns)
        targets = dataset.targets if reads != "prompts" else []
        counts = {"rows": len(dataset), "tokens": sum(row.shape[1] for row in dataset.rows), "targets": sum(targets)}
        log.info("%s: %s.", key, ", ".join(f"{count:,} {what}" for what, count in counts.items() if count))
        if dataset.overlong:
            fate = "cut" if overlong == "cut" else "dropped"
            log.warning(
                "%s: %d rows were longer than data.max_length=%d, and were %s.",
                key,
                dataset.overlong,
                self.max_length,
                fate,
            )
        if idle := targets.count(0):
            log.warning("%s: %d rows have no target, and teach nothing.", key, idle)
        if reads == "pairs" and (equal := sum(map(np.array_equal, dataset.rows[::2], dataset.rows[1::2]))):
            log.warning("%s: in %d pairs both sides have the same tokens, so they teach nothing.", key, equal)
        return dataset
